import asyncio
import json

import numpy as np
import pytest

from decision import pipeline
from decision.scoring.executor import LocalExecutor
from tests.support.hashes import HashScorer
from tests.support.replay import replay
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


@pytest.mark.parametrize(("version", "limit"), [(2, 60), (4, 80)])
async def test_a_value_that_the_model_always_favours_is_given_less_often(version, limit):
    executor = LocalExecutor(make_model(), LeaningScorer())
    schema = {"letter": {"choices": list("ABCD")}}
    before, after = [
        sum(r.decision["letter"] == "A" for r in await decide(executor, schema, prompt_version=v))
        for v in (1, version)
    ]
    assert after < limit < 85 < before


async def test_only_the_smaller_fields_of_names_are_probed_and_with_their_descriptions():
    sizes = {"a": 32, "b": 30, "c": 31, "huge": 33}
    schema = {name: {"choices": [f"v{n}" for n in range(size)]} for name, size in sizes.items()}
    schema |= {"flag": {"type": "boolean", "nullable": True}, "stars": {"choices": [1, 2]}}
    schema["team"] = {"choices": {"sales": "Prices", "tech_help": None, "_": " "}, "nullable": True}
    executor = LocalExecutor(make_model(), scorer := HashScorer())
    [result] = await decide(executor, schema, ["a"], trace=True)
    assert [name for name, own in result.trace.items() if own.bias] == ["b", "c", "team"]
    texts = [byte_level().decode(prompt).split('"')[-2] for prompt, *_ in scorer.calls[:4]]
    assert texts == ["Prices", "tech help", "N/A", "N/A"]


async def test_the_middle_of_a_scale_is_favoured_without_a_probe():
    executor = LocalExecutor(make_model(), scorer := HashScorer())
    schema = {"stars": {"choices": [3, 1, 2], "nullable": True}}
    [result] = await decide(executor, schema, ["a"], trace=True)
    weights = {key: np.exp(bias) for key, bias in result.trace["stars"].bias.items()}
    assert weights == pytest.approx({"1": 0.6, "2": 1.8, "3": 0.6, "null": 1})
    assert len(scorer.calls) == 1


async def test_a_model_that_is_sure_and_right_on_every_probe_is_left_alone():
    tokenizer = byte_level()

    class RightScorer(HashScorer):
        def next_logprobs(self, tokens):
            logprobs = super().next_logprobs(tokens) - 20
            logprobs[tokenizer.encode(tokenizer.decode(tokens).partition('Text: "')[2][0])] = 0
            return logprobs

    schema = {"letter": {"choices": list("ABCD")}}
    [result] = await decide(LocalExecutor(make_model(), RightScorer()), schema, ["A"], trace=True)
    assert result.trace["letter"].bias == pytest.approx(dict.fromkeys("ABCD", 0), abs=1e-3)


async def test_in_version_2_null_keeps_its_share_and_an_undemonstrated_flag_is_left_alone():
    schema, keys = LETTERS | {"flag": {"type": "boolean"}}, {"trace": True, "prompt_version": 2}
    [result] = await decide(LocalExecutor(make_model(), LeaningScorer()), schema, ["a"], **keys)
    assert result.trace["letter"].bias["A"] < 0 == result.trace["letter"].bias["null"]
    assert result.trace["flag"].bias is None


@pytest.mark.parametrize(("usual", "expected"), [(-3, -1.5), (1, 0)])
async def test_in_version_2_a_flag_that_some_probes_set_is_shifted_until_none_does(usual, expected):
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
        schema=LETTERS | {"f": {"type": "boolean"}}, contexts=["a"], trace=True, prompt_version=2
    )
    [result] = (await pipeline.decide(request, LocalExecutor(make_model(), TouchyScorer()))).results
    assert result.trace["f"].bias == pytest.approx({"true": expected, "false": 0}, abs=1e-5)


async def test_it_is_measured_once_for_a_schema_unless_the_cache_is_off():
    executor = LocalExecutor(make_model(), scorer := HashScorer())
    first, second = await asyncio.gather(*(decide(executor, contexts=["a"]) for _ in range(2)))
    assert len(scorer.calls) == 5 + 2
    assert first == second == await decide(executor, contexts=["a"], cache_prompt=False)
    assert len(scorer.calls) == 2 * 5 + 3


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


@pytest.mark.parametrize(("version", "expected"), [(2, "apple press"), (4, "food")])
async def test_a_phrase_does_not_win_on_a_first_word_that_the_model_would_end(version, expected):
    tokenizer = byte_level()

    class CopyingScorer(HashScorer):
        def next_logprobs(self, tokens):
            prompt, _, reply = tokenizer.decode(tokens).rpartition("assistant\n")
            logprobs = np.full(self.vocab_size, -8.0)
            if "An apple" in prompt and reply.endswith('": "'):
                logprobs[[tokenizer.encode(word)[0] for word in ("apple", "food")]] = -0.2, -2
            return logprobs

    schema, executor = (
        {"f": {"choices": ["food", "apple press"]}},
        LocalExecutor(make_model(), CopyingScorer()),
    )
    [result] = await decide(executor, schema, ["An apple"], prompt_version=version, trace=True)
    assert result.decision["f"] == expected
    replayed = replay(result.trace["f"].model_dump(), executor.scorer.next_logprobs)
    assert result.fields["f"].probabilities == pytest.approx(replayed, abs=1e-6)


async def test_phrases_that_part_at_their_last_token_cost_no_more_rows():
    executor = LocalExecutor(make_model(), HashScorer())
    schema = {"f": {"choices": ["plan X", "plan Y"], "nullable": True}}
    old, new = [await decide(executor, schema, ["a"], prompt_version=v) for v in (2, 4)]
    assert old[0].usage.scored_rows == new[0].usage.scored_rows
