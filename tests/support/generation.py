"""A target and a drafter in this process, joined by their real sockets."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import dataclass, field
from uuid import uuid4

import pytest

from speculative.generation import Generation
from speculative.options import SpeculationOptions
from speculative.request import VerifyRequest
from speculative.validation import validate_draft
from treepass.frontend.openai_api import Generator
from treepass.frontend.verify_api import answer_verify

# A tiny drafter is no faster than a tiny target, so an adaptive depth would be zero.
# The long wait makes the drafts independent of timing.
_FIXED = {"max_depth": 4, "adaptive": False, "max_wait_ms": 120_000}
CHAIN = SpeculationOptions(**_FIXED)
TREE = SpeculationOptions(**_FIXED, paths=6)
REJECTION = SpeculationOptions(**_FIXED, verification="rejection")

_JSON_SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["time", "timer"]},
        "note": {"type": "string", "minLength": 20},
    },
    "required": ["kind", "note"],
    "additionalProperties": False,
}
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "seeded": {},
    "top_k": {"top_k": 8},
    "top_p": {"top_p": 0.7},
    "min_p": {"min_p": 0.2},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": -0.4},
    "logit_bias": {"logit_bias": {"70": 4, "71": 3}},
    "min_tokens": {"min_tokens": 30, "logit_bias": {"2": 6}, "ignore_eos": False},
    "bad_words": {"bad_words": ["e", "time"], "temperature": 0.6},
    "json_schema": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "ticket", "schema": _JSON_SCHEMA},
        },
        "ignore_eos": False,
    },
}


def completion(**keys):
    defaults = {"prompt": "My card was charged twice.", "max_tokens": 48, "temperature": 1}
    return defaults | {"seed": 7, "ignore_eos": True, "return_token_ids": True} | keys


def tokens(response):
    return response["choices"][0]["token_ids"]


def count_drafts(response):
    """Accepted, and rejected."""
    details = response["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def assert_same_output(drafted, plain):
    assert drafted["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
    for ours, theirs in zip(drafted["choices"], plain["choices"], strict=True):
        assert ours | {"logprobs": None} == theirs | {"logprobs": None}
        if theirs["logprobs"]:
            assert ours["logprobs"]["tokens"] == theirs["logprobs"]["tokens"]
            for key in ("token_logprobs", "top_logprobs"):
                expected = [pytest.approx(entry, abs=1e-4) for entry in theirs["logprobs"][key]]
                assert ours["logprobs"][key] == expected


async def verify(engine, **keys):
    request = VerifyRequest(**keys)
    distribution = validate_draft(
        request, request.draft_logits, engine.vocab_size, engine.scorer.max_tokens
    )
    return await answer_verify(engine.scorer, request, distribution)


@dataclass
class Pair:
    """A target, and the drafters that `connect` last gave it."""

    engine: object
    tool_parser: str | None = "hermes"
    pool: str | None = None
    steps: list = field(default_factory=list)

    def __post_init__(self):
        self.generator = Generator(self.engine, "tiny", self.steps.append, self.tool_parser)
        self._plain = {}

    async def connect(self, *addresses):
        self.pool = uuid4().hex
        async with asyncio.timeout(60):
            for address in addresses:
                while not await self.engine.add_drafter(self.pool, address):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)

    def stream(self, body, options=CHAIN):
        generation = Generation.from_data(body, is_chat="messages" in body)
        return aclosing(self.generator.generate(generation, options, self.pool))

    async def generate(self, body, options=CHAIN):
        async with self.stream(body, options) as chunks:
            return json.loads(await anext(chunks))

    async def compare(self, body, options=CHAIN):
        """The drafted response, which must equal the plain one."""
        plain = await self.generate(body | {"speculation": False})
        drafted = await self.generate(body | {"speculation": True}, options)
        assert count_drafts(plain) == (0, 0)
        assert_same_output(drafted, plain)
        return drafted

    async def _recall_plain(self, body):
        """Generated alone and once, as many tests compare with the same seeded texts."""
        if (key := json.dumps(body)) not in self._plain:
            self._plain[key] = await self.generate(body | {"speculation": False})
        return self._plain[key]

    async def compare_together(self, bodies, options=CHAIN):
        plain = [await self._recall_plain(body) for body in bodies]
        drafted = await asyncio.gather(*(self.generate(body, options) for body in bodies))
        for ours, theirs in zip(drafted, plain, strict=True):
            assert_same_output(ours, theirs)
        return drafted
