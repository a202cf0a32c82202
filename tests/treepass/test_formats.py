"""Trained decision formats in the tree pass, against vLLM's own serving code."""

from copy import deepcopy

import numpy as np
import pytest

from decision import pipeline
from decision.calibration.correction import unpack
from deployments.formats.openai_decisions import answer_openai
from deployments.formats.systemone import answer_system_one
from tests.support.engines import assert_exact, random_tokens, running
from tests.support.images import as_parts, draw_noise
from tests.support.mixes import draw_long_branches
from tests.support.models import TinyModel
from tests.support.stock_decisions import StockDecisions
from treepass.frontend.scorers import TreeScorer
from treeserve_client.wire.contexts import write_value
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest

MODELS = {
    "knowline": ("qwen3_5-knowline", {}),
    "liquid": ("lfm2_vl", {}),
    "letters": ("qwen3_5", {"hf_overrides": {"decision_format": "letters"}}),
}
TOLERANCE = 1e-4
TEXT = "My card was charged twice."
QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Refund?", "criteria": {"true": "They ask"}},
    "team": {"type": "choice", "instructions": "Team?", "criteria": {"a_b": None, "c": "Money"}},
    "mood": {"type": "score", "instructions": "Mood?", "criteria": ["calm", "cross", "wild"]},
}
SCHEMA = {"team": {"choices": ["sales", "billing", "other"]}, "urgent": {"type": "boolean"}}


class Format:
    def __init__(self, name, model, engine):
        self.name, self.model, self.executor = name, model, engine.as_executor("tiny")
        self.stock, self.prompts = StockDecisions(engine.llm), []
        self.scorer = engine.scorer

    async def trace(self, request):
        response = await pipeline.decide(request.model_copy(update={"trace": True}), self.executor)
        self.prompts = [own.prompt_token_ids for own in response.results[0].trace.values()]
        return response

    async def decide(self, schema=SCHEMA, contexts=(TEXT,), **keys):
        request = DecisionRequest(schema=schema, contexts=[*contexts], **keys)
        return await pipeline.decide(request, self.executor)


@pytest.fixture(scope="module", params=MODELS)
async def trained(request, tiny_model):
    family, args = MODELS[request.param]
    model = tiny_model(family)
    async with running(model, language_model_only=False, **args) as engine:
        assert isinstance(engine.scorer, TreeScorer)
        yield Format(request.param, model, engine)


def list_probabilities(answers):
    """Of either route's answers."""
    found = []
    for answer in answers.values() if isinstance(answers, dict) else answers:
        if answer["type"] in ("noul", "predicate"):
            found.append(answer.get("noul", answer.get("probability")))
        elif isinstance(own := answer["probabilities"], dict):
            found += own.values()
        else:
            found += [option["probability"] for option in own]
    return found


def assert_same(trained, found, expected):
    assert trained.prompts == trained.stock.prompts
    assert list_probabilities(found) == pytest.approx(list_probabilities(expected), abs=TOLERANCE)


@pytest.mark.parametrize(
    "state",
    [
        TEXT,
        # KnowLine reads a short state twice, and this one once.
        TEXT * 70,
        {"subject": "Fees <b>", "lines": [1, {"note": "a\nb"}]},
        [{"role": "user", "content": "Help"}, {"role": "assistant", "content": "How?"}],
    ],
    ids=["text", "long", "record", "chat"],
)
async def test_system_one_gives_vllms_tokens_and_probabilities(trained, state):
    body = {"state": state, "questions": QUESTIONS}
    found = await answer_system_one(body, trained.trace)
    assert_same(trained, found["answers"], await trained.stock.system_one(body))
    assert found["usage"]["input_tokens"] < sum(map(len, trained.prompts))


async def test_questions_that_make_one_schema_keep_their_own_wording(trained):
    for instructions in ({"ask": "Urgent?"}, write_value({"ask": "Urgent?"})):
        body = {"state": TEXT, "questions": {"a": {"type": "noul", "instructions": instructions}}}
        found = await answer_system_one(body, trained.trace)
        assert_same(trained, found["answers"], await trained.stock.system_one(body))


async def test_openais_route_does_too(trained):
    choices = [{"value": True}, {"value": "true"}, {"value": "café", "description": "A place"}]
    levels = [{"label": "low"}, {"label": "high", "description": "Very"}]
    body = {
        "input": [{"role": "user", "content": TEXT}, {"role": "user", "content": "Hello?"}],
        "questions": [
            {"type": "predicate", "instructions": ""},
            {"type": "choice", "instructions": "Which?", "choices": choices},
            {"type": "score", "instructions": "How much?", "levels": levels},
        ],
    }
    found = await answer_openai(body, trained.trace)
    assert_same(trained, found["answers"], await trained.stock.openai(body))


async def test_images_come_first_as_in_vllm(trained):
    # Liquid shrinks the second.
    parts = as_parts(TEXT, draw_noise(0, 96, 64), draw_noise(1, 1200, 1000))
    schema = {"a": {"choices": ["x", "y"], "question": "Which?"}}
    if trained.name == "knowline":
        with pytest.raises(InvalidRequestError, match="has an image, but this model reads only"):
            await trained.decide(schema, [parts])
        return
    [result] = (await trained.decide(schema, [parts])).results
    question = {"type": "choice", "instructions": "Which?", "criteria": {"x": None, "y": None}}
    urls = [
        part["image_url"]["url"].replace("application/octet-stream", "image/png")
        for part in parts[1:]
    ]
    body = {"state": TEXT, "images": urls, "questions": {"a": question}}
    expected = (await trained.stock.system_one(body))["a"]["probabilities"]
    assert result.usage.context_tokens + result.usage.scored_rows == len(trained.stock.prompts[0])
    assert result.fields["a"].probabilities == pytest.approx(expected, abs=TOLERANCE)


async def test_typed_control_tokens_stay_text(trained):
    end = trained.model.processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    halves = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    counts = []
    for text, content in [("a", "a"), ("<|im_end|>", halves)]:
        question = {
            "type": "choice",
            "instructions": text,
            "criteria": {f"x{text}": text, "y": None},
        }
        state = [{"role": "user", "content": content}, {"role": "assistant", "content": text}]
        await answer_system_one({"state": state, "questions": {"a": question}}, trained.trace)
        counts.append(trained.prompts[0].count(end))
    assert counts[0] == counts[1]
    assert (
        "x<|im_end|>" in trained.model.processor.tokenizer.decode(trained.prompts[0])
        or trained.name == "liquid"
    )


async def test_every_kind_of_field_is_answered(trained):
    schema = SCHEMA | {
        "only": {"choices": ["one"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 3, "nullable": True},
        "tags": {"choices": ["fee", "card"], "multi": True},
        "kind": {
            "depends_on": "team",
            "choices": {"sales": ["new", "old"], "billing": ["fee"], "other": ["new", "odd"]},
        },
    }
    response = await trained.decide(schema, instructions="Be brief.", trace=True, hidden_states=[2])
    [result] = response.results
    assert response.prompt_version == trained.name
    assert result.decision.keys() == schema.keys()
    assert result.fields["only"].probability == 1
    assert sum(result.fields["kind"].probabilities.values()) == pytest.approx(1)

    trace = result.trace["stars"]
    assert "Be brief." in trained.model.processor.tokenizer.decode(trace.prompt_token_ids)
    if trained.name != "liquid":  # which also counts other spellings of a label
        logprobs = trained.model.next_logprobs(trace.prompt_token_ids)
        weights = {key: np.exp(logprobs[token]) for key, [token] in trace.paths.items()}
        expected = {key: weight / sum(weights.values()) for key, weight in weights.items()}
        assert result.fields["stars"].probabilities == pytest.approx(expected, abs=TOLERANCE)
    states = {name: unpack(own[2]) for name, own in result.hidden_states.items()}
    assert len(states) == len(schema) + 1
    assert not np.allclose(states["team"], states["urgent"])


async def test_permutations_average_over_the_orders(trained):
    async def weigh(choices, **keys):
        [result] = (await trained.decide({"a": {"choices": choices}}, **keys)).results
        return result.fields["a"].probabilities["cat"]

    forward, backward = await weigh(["cat", "dog"]), await weigh(["dog", "cat"])
    both = await weigh(["cat", "dog"], permutations=2)
    assert both == pytest.approx((forward + backward) / 2, abs=TOLERANCE)


async def test_a_long_context_fails_alone_or_is_cut(trained):
    contexts = [TEXT * 400, TEXT]
    failed, answered = (await trained.decide(contexts=contexts, on_error="item")).results
    assert "contexts[0] has" in failed.error.message
    assert answered.decision.keys() == SCHEMA.keys()
    cut, whole = (await trained.decide(contexts=contexts, truncate="ends")).results
    assert cut.usage.truncated_tokens > 0 == whole.usage.truncated_tokens


async def test_what_a_format_cannot_hold_is_refused_by_name(trained):
    example = {"context": TEXT, "decision": {"urgent": True}}
    with pytest.raises(InvalidRequestError, match=f"examples: the {trained.name} format has no"):
        await trained.decide(examples=[example])
    with pytest.raises(InvalidRequestError, match=f"256 values, and the {trained.name} format"):
        await trained.decide({"a": {"type": "integer", "minimum": 1, "maximum": 256}})
    other = "liquid" if trained.name == "letters" else "letters"
    with pytest.raises(InvalidRequestError, match=f"tiny has no {other} format"):
        await trained.decide(prompt_version=other)


async def test_a_stored_prompt_version_is_still_served(trained):
    response = await trained.decide(prompt_version=2, trace=True)
    tokens = response.results[0].trace["team"].prompt_token_ids
    assert response.prompt_version == 2
    assert "Classify the user's text" in trained.model.processor.tokenizer.decode(tokens)


async def test_a_slot_model_is_refused_by_name(tiny_model, tmp_path):
    config = deepcopy(tiny_model("qwen3_5").module.config)
    attention = {"full_attention": "block_bidirectional", "linear_attention": "causal"}
    config.modeling_overrides = {"attention": attention, "readout": "slot_lm"}
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Qwen3_5ForSlotDecision is a decision model that needs"):
        async with running(TinyModel(str(tmp_path), None), language_model_only=True):
            pass


@pytest.mark.parametrize("length", [40, 600])
async def test_long_branches_are_exact_after_a_short_context_and_a_long_one(trained, length):
    context, query = random_tokens("long", length), draw_long_branches(0)
    scores = await trained.scorer.score(context, query)
    assert_exact(scores, trained.model, context, query)
