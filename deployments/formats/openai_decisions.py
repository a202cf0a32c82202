"""OpenAI's `POST /v1/decisions`."""

import json
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from decision.prompt.formats import TypedQuestion
from deployments.formats.questions import (
    MAX_OPTIONS,
    MAX_QUESTIONS,
    Decide,
    Option,
    Question,
    ask,
    expect_level,
    find_likeliest,
    number_if_repeated,
)
from treeserve_client.wire.contexts import ImageUrl, Piece, write_value
from treeserve_client.wire.errors import quote
from treeserve_client.wire.input_model import ClosedModel, RequestModel
from treeserve_client.wire.request import CacheKey

_PART_KEYS = {
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "input_json": "data",
    "input_image": "image_url",
}
_INSTRUCTING_ROLES = ("system", "developer")
# More turns than a window holds. Each takes a kilobyte to read.
_MAX_ITEMS = 65_536


def _read_parts(content: object) -> list[Piece]:
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of parts")
    pieces: list[Piece] = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if (key := _PART_KEYS.get(str(kind))) is None:
            raise ValueError(f"this server reads text, JSON and images, not {quote(kind)}")
        if key not in part:
            raise ValueError(f"a part of type {kind} needs {key}")
        text = write_value(part[key])
        pieces += ["\n", ImageUrl(text) if kind == "input_image" else text]
    return pieces[1:]


def _write_instructions(pieces: list[Piece]) -> str:
    if any(isinstance(piece, ImageUrl) for piece in pieces):
        raise ValueError("instructions take no image; put it in a user's message")
    return "".join(map(str, pieces))


def _list_items(input_: object) -> object:
    return [{"role": "user", "content": input_}] if isinstance(input_, str) else input_


_Content: TypeAlias = Annotated[list[Piece], PlainValidator(_read_parts)]
_Text: TypeAlias = Annotated[
    str, BeforeValidator(lambda given: _write_instructions(_read_parts(given)))
]


class _Item(RequestModel):
    """A message, a tool call or a tool's output."""

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: _Content = Field([])
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: _Content = Field([])

    @model_validator(mode="after")
    def _check_instructions(self) -> Self:
        if self.role in _INSTRUCTING_ROLES:
            _write_instructions(self.content)
        return self

    def write_turn(self) -> list[Piece]:
        speaker = f"{self.role or self.type} {self.name}".strip()
        return [f"{speaker}: ", *self.content, self.arguments, self.input, *self.output]


class _Question(ClosedModel):
    instructions: _Text
    name: str | None = None


class _Predicate(_Question):
    type: Literal["predicate"]

    def list_options(self) -> list[Option]:
        return [(True, ""), (False, "")]

    def convert(self, name: str) -> TypedQuestion:
        return TypedQuestion(name, "noul", self.instructions, None)

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {"probability": probabilities[0]}


class _Option(ClosedModel):
    value: str | bool
    description: str | None = None


class _Choice(_Question):
    type: Literal["choice"]
    choices: list[_Option] = Field(min_length=2, max_length=MAX_OPTIONS)

    def list_options(self) -> list[Option]:
        # Here true and "true" are two choices, where a field would take them for one.
        taken = {write_value(c.value) for c in self.choices if isinstance(c.value, bool)}
        return [
            (f"the word {c.value}" if c.value in taken else c.value, c.description or "")
            for c in self.choices
        ]

    def convert(self, name: str) -> TypedQuestion:
        """As vLLM does, which shows each value as JSON."""
        options = {
            json.dumps(c.value, ensure_ascii=False): c.description or None for c in self.choices
        }
        return TypedQuestion(name, "choice", self.instructions or None, options)

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        pairs = zip(self.choices, probabilities, strict=True)
        return {
            "choice": self.choices[find_likeliest(probabilities)].value,
            "probabilities": [{"value": c.value, "probability": p} for c, p in pairs],
            "confidence": max(probabilities),
        }


class _Level(ClosedModel):
    label: str
    description: str | None = None


class _Score(_Question):
    type: Literal["score"]
    levels: list[_Level] = Field(min_length=2, max_length=MAX_OPTIONS)

    def list_options(self) -> list[Option]:
        labels = number_if_repeated([level.label for level in self.levels])
        return [(label, self.levels[n].description or "") for n, label in enumerate(labels)]

    def convert(self, name: str) -> TypedQuestion:
        levels = [" - ".join(filter(None, [own.label, own.description])) for own in self.levels]
        return TypedQuestion(name, "score", self.instructions or None, number_if_repeated(levels))

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {
            "score": expect_level(probabilities),
            "probabilities": [
                {"value": n, "label": level.label, "probability": probabilities[n]}
                for n, level in enumerate(self.levels)
            ],
            "confidence": max(probabilities),
        }


class OpenAIDecisionRequest(ClosedModel):
    input: Annotated[
        list[_Item], Field(min_length=1, max_length=_MAX_ITEMS), BeforeValidator(_list_items)
    ]
    questions: list[Annotated[_Predicate | _Choice | _Score, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )
    model: str | None = None
    prompt_cache_key: CacheKey | None = None
    prompt_cache_options: dict[str, Any] | None = None
    safety_identifier: str | None = None


async def answer_openai(data: object, decide: Decide) -> dict[str, Any]:
    request = OpenAIDecisionRequest.from_data(data)
    instructions = [
        _write_instructions(item.content)
        for item in request.input
        if item.role in _INSTRUCTING_ROLES
    ]
    turns = [item for item in request.input if item.role not in _INSTRUCTING_ROLES]
    is_plain = [turn.role for turn in turns] == ["user"]
    transcript = [piece for turn in turns for piece in ("\n\n", *turn.write_turn())][1:]
    pieces = turns[0].content if is_plain else transcript
    # vLLM takes only users' messages, and names no speaker.
    is_users = all(turn.role == "user" for turn in turns)
    said = [piece for turn in turns for piece in ("\n\n", *turn.content)][1:]
    state = "".join(map(str, said if is_users else pieces))
    questions = [
        Question(sent.instructions, sent.list_options(), sent.convert(f"questions[{n}]"))
        for n, sent in enumerate(request.questions)
    ]
    options = {
        "model": request.model,
        "instructions": "\n\n".join(instructions),
        "prompt_cache_key": request.prompt_cache_key,
    }
    answers = await ask(decide, "input", pieces, state, questions, options)
    pairs = zip(request.questions, answers.probabilities, strict=True)
    cache = {"cached_tokens": answers.cached_tokens, "cache_write_tokens": 0}
    return {
        "model": answers.model,
        "answers": [{"type": q.type, "name": q.name} | q.answer(chances) for q, chances in pairs],
        "usage": {
            "input_tokens": answers.input_tokens,
            "input_tokens_details": cache,
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answers.input_tokens,
        },
    }
