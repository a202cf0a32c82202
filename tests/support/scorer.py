import zlib

import numpy as np

from decision import DecisionRequest
from decision.calibration.profile import Weights
from decision.pipeline import decide
from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor
from decision.scoring.model import Model
from tests.support.tokenizers import byte_level
from tokentree import Scores


def make_model(name="hash", **weights):
    compiler = Compiler(TokenizerSpec.of(byte_level(), HashScorer.max_tokens))
    return Model(name, Weights(**{"model": name, "revision": "1"} | weights), compiler)


class HashScorer:
    """Stands in for a model where only the logic around it is tested: scores hash the tokens."""

    max_tokens = 2047

    def __init__(self, vocab_size=512):
        self.vocab_size, self.calls = vocab_size, []

    def next_logprobs(self, tokens):
        rng = np.random.default_rng(zlib.crc32(np.array(tokens)))
        logits = 2 * rng.standard_normal(self.vocab_size)
        return logits - np.logaddexp.reduce(logits)

    async def score(self, context, query, cache_salt=None):
        self.calls.append((context, query, cache_salt))
        assert len(context) + query.depth <= self.max_tokens
        rows = [self.next_logprobs([*context, *f.path])[list(f.choices)] for f in query.forks]
        return Scores(np.concatenate(rows, dtype=np.float32), 0, len(query.tree))


async def list_scored_tokens(tokenizer, request):
    """For each pass that a request takes: its prompt, and each fork's path and choices."""
    scorer = HashScorer(len(tokenizer))
    compiler = Compiler(TokenizerSpec.of(tokenizer, scorer.max_tokens))
    model = Model("hash", Weights(model="hash", revision="1"), compiler)
    await decide(DecisionRequest.from_data(request), LocalExecutor(model, scorer))
    return [
        [prompt, [[list(fork.path), list(fork.choices)] for fork in query.forks]]
        for prompt, query, _ in scorer.calls
    ]
