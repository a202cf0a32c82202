import asyncio
import json

import numpy as np
import pytest

from decision import pipeline
from decision.scoring.executor import LocalExecutor
from decision.scoring.lean import PROBES
from tests.support.hashes import HashScorer
from tests.support.scorer import make_model
from tests.support.tokenizers import byte_level
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.request import DecisionRequest

LETTERS = {"letter": {"choices": list("ABCD"), "nullable": True}}
CONTEXTS = [f"Ticket {n}" for n in range(100)]


class LeaningScorer(HashScorer):
    """Favours one token, whatever the text."""

    def __init__(self, text="A"):
        super().__init__()
        [self.favoured] = byte_level().encode(text)

    def next_logprobs(self, tokens):
        logprobs = super().next_logprobs(tokens) / 2
        logprobs[self.favoured] += 3
        return logprobs - 3


async def decide(executor, schema=LETTERS, contexts=CONTEXTS, **keys):
    request = DecisionRequest(schema=schema, contexts=contexts, demonstrations=False, **keys)
    return (await pipeline.decide(request, executor)).results


async def test_a_value_that_the_model_always_favours_is_given_far_less_often():
    executor = LocalExecutor(make_model(), LeaningScorer())
    schema = {"letter": {"choices": list("ABCD")}}
    before, after = [
        sum(r.decision["letter"] == "A" for r in await decide(executor, schema, prompt_version=v))
        for v in (1, 2)
    ]
    assert after < 60 < 85 < before


async def test_null_keeps_its_share_and_an_undemonstrated_flag_is_left_alone():
    schema = LETTERS | {"flag": {"type": "boolean"}}
    [result] = await decide(LocalExecutor(make_model(), LeaningScorer()), schema, ["a"], trace=True)
    assert result.trace["letter"].bias["A"] < 0 == result.trace["letter"].bias["null"]
    assert result.trace["flag"].bias is None


@pytest.mark.parametrize(("usual", "expected"), [(-3, -1.5), (1, 0)])
async def test_a_flag_that_only_some_probes_set_is_shifted_until_none_does(usual, expected):
    tokenizer = byte_level()
    true, false = (tokenizer.encode(text)[0] for text in (" true", " false"))

    class TouchyScorer(HashScorer):
        def next_logprobs(self, tokens):
            logprobs = super().next_logprobs(tokens)
            logprobs[true] = logprobs[false] + (
                1.5 if "upset" in tokenizer.decode(tokens) else usual
            )
            return logprobs

    request = DecisionRequest(
        schema=LETTERS | {"f": {"type": "boolean"}}, contexts=["a"], trace=True
    )
    [result] = (await pipeline.decide(request, LocalExecutor(make_model(), TouchyScorer()))).results
    assert result.trace["f"].bias == pytest.approx({"true": expected, "false": 0}, abs=1e-5)


async def test_it_is_measured_once_for_a_schema_unless_the_cache_is_off():
    executor = LocalExecutor(make_model(), scorer := HashScorer())
    first, second = await asyncio.gather(*(decide(executor, contexts=["a"]) for _ in range(2)))
    assert len(scorer.calls) == len(PROBES) + 2
    assert first == second == await decide(executor, contexts=["a"], cache_prompt=False)
    assert len(scorer.calls) == 2 * len(PROBES) + 3


async def test_an_answer_does_not_depend_on_the_other_contexts():
    alone = await decide(LocalExecutor(make_model(), HashScorer()), contexts=CONTEXTS[:1])
    assert alone[0] == (await decide(LocalExecutor(make_model(), HashScorer())))[0]


async def test_a_failed_measurement_fails_its_request_and_is_not_kept():
    class BrokenScorer(HashScorer):
        async def score(self, *_):
            raise DecisionError("it broke")

    model = make_model()
    [failed] = await decide(LocalExecutor(model, BrokenScorer()), contexts=["a"], on_error="item")
    assert failed.error.message == "it broke"
    [result] = await decide(LocalExecutor(model, HashScorer()), contexts=["a"], trace=True)
    assert any(result.trace["letter"].bias.values())


@pytest.mark.parametrize("labels", ["", "C", "ABCDE"])
async def test_a_model_that_is_sure_gets_its_whole_list(labels):
    tokenizer = byte_level()

    class SureScorer(HashScorer):
        def next_logprobs(self, tokens):
            prompt, _, reply = tokenizer.decode(tokens).rpartition("assistant\n")
            true = list(labels) if "Ticket" in prompt else []
            answers = [true, *({label: label in true} for label in "ABCDEF")]
            logprobs = np.full(self.vocab_size, -20.0)
            for text in (json.dumps({"letters": answer}) for answer in answers):
                if text.startswith(reply):
                    logprobs[tokenizer.encode(text)[len(tokenizer.encode(reply))]] = 0
            return logprobs

    schema = {"letters": {"choices": list("ABCDEF"), "multi": True}}
    [result] = await decide(LocalExecutor(make_model(), SureScorer()), schema, ["Ticket"])
    assert result.decision["letters"] == list(labels)
    assert result.fields["letters"].probability > 0.99
