import zlib

import numpy as np

from decision.compiler import Compiler
from decision.dialect import Dialect
from decision.model import Model
from decision.profile import Weights
from tests.support.tokenizers import byte_level
from tokentree import Scores


def make_model(name="hash", **weights):
    compiler = Compiler(Dialect.of(byte_level(), HashScorer.max_tokens))
    return Model(name, Weights(**{"model": name, "revision": "1"} | weights), compiler)


class HashScorer:
    """Stands in for a model where only the logic around it is tested: scores hash the tokens."""

    max_tokens = 2047

    def __init__(self):
        self.calls = []

    def next_logprobs(self, tokens):
        logits = 2 * np.random.default_rng(zlib.crc32(np.array(tokens))).standard_normal(512)
        return logits - np.logaddexp.reduce(logits)

    async def score(self, context, query, cache_salt=None):
        self.calls.append((context, query, cache_salt))
        assert len(context) + query.depth <= self.max_tokens
        rows = [self.next_logprobs([*context, *f.path])[list(f.choices)] for f in query.forks]
        return Scores(np.concatenate(rows, dtype=np.float32), 0, len(query.tree))
