"""A stand-in for a model that knows what it wants to reply."""

import json

import numpy as np

from decision import pipeline
from decision.scoring.executor import LocalExecutor
from tests.support.hashes import HashScorer
from tests.support.scorer import make_model
from tests.support.tokenizers import byte_level
from tokentree.scorer import NO_ATTACHMENTS, Scores
from treeserve_client.wire.request import DecisionRequest

_TURN = "<|im_start|>assistant\n"


class WishScorer(HashScorer):
    """`wish` is given the user's message. It gives a decision, which may be begun at any key."""

    def __init__(self, wish):
        super().__init__()
        self._wish, self._tokenizer = wish, byte_level()

    async def score(self, context, query, prefix_len=0, attachments=NO_ATTACHMENTS):
        self.calls.append((context, query, attachments.cache_salt))
        assert len(context) + query.depth <= self.max_tokens
        rows = [self._weigh([*context, *fork.path], fork.choices) for fork in query.forks]
        return Scores(np.concatenate(rows, dtype=np.float32), 0, len(query.tree))

    def _weigh(self, tokens, choices):
        prompt = self._tokenizer.decode(tokens).rpartition(_TURN)[0]
        decision = self._wish(prompt.rpartition("<|im_start|>user\n")[2])
        begun = self._spell(tokens)[len(self._spell(self._encode(prompt + _TURN))) :]
        spelt = [self._spell([token]) for token in choices]
        for name, value in _list(decision):
            reply = json.dumps({name: value}, ensure_ascii=False)
            if f"Question: {name}" in prompt:  # the question layout
                reply = f"The best match is {json.dumps(value)}."
                if "Allowed values: Yes, No" in prompt:
                    reply = "Yes." if value else "No."
            wanted = self._spell(self._encode(reply))
            if fits := [own for own in spelt if wanted.startswith(begun + own)]:
                return np.where([own == max(fits, key=len) for own in spelt], -1e-3, -12.0)
        return np.full(len(choices), -12.0)

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _spell(self, tokens):
        return "".join(self._tokenizer.convert_ids_to_tokens(tokens))


def _list(decision):
    """A list may also be begun at any of its items."""
    for name, value in decision.items():
        yield name, value
        if isinstance(value, list):
            yield from ((name, value[first:]) for first in range(1, len(value)))


async def decide_wishing(wish, schema, contexts, embedder=None, **keys):
    """Gives the response, and the scorer. `wish` may be a decision itself."""
    scorer = WishScorer(wish if callable(wish) else lambda _: wish)
    request = DecisionRequest(schema=schema, contexts=contexts, **keys)
    executor = LocalExecutor(make_model(), scorer)
    return await pipeline.decide(request, executor, embedder=embedder), scorer
