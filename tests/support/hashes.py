import zlib

import numpy as np

from tokentree import Scores


class HashScorer:
    """Stands in for a model where only the logic around it is tested: scores hash the tokens."""

    max_tokens = 2047

    def __init__(self, vocab_size=512):
        self.vocab_size, self.calls = vocab_size, []

    def next_logprobs(self, tokens):
        rng = np.random.default_rng(zlib.crc32(np.array(tokens)))
        logits = 2 * rng.standard_normal(self.vocab_size)
        return logits - np.logaddexp.reduce(logits)

    async def score(self, context, query, cache_salt=None, prefix_len=0):
        self.calls.append((context, query, cache_salt))
        assert len(context) + query.depth <= self.max_tokens
        rows = [self.next_logprobs([*context, *f.path])[list(f.choices)] for f in query.forks]
        return Scores(np.concatenate(rows, dtype=np.float32), 0, len(query.tree))
