"""OpenAI's `POST /v1/decisions`."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from deployments.formats.questions import (
    MAX_OPTIONS,
    MAX_QUESTIONS,
    Decide,
    Option,
    Question,
    as_text,
    ask,
    expect_level,
    find_likeliest,
    number_if_repeated,
)
from treewire.errors import InvalidRequestError, explain, quote

_PART_KEYS = {
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "input_json": "data",
}
_INSTRUCTING_ROLES = ("system", "developer")


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if (key := _PART_KEYS.get(str(kind))) is None:
            raise ValueError(f"this server reads text and JSON parts only, not {quote(kind)}")
        if key not in part:
            raise ValueError(f"a part of type {kind} needs {key}")
        texts.append(as_text(part[key]))
    return "\n".join(texts)


def _list_items(input_: object) -> object:
    return [{"role": "user", "content": input_}] if isinstance(input_, str) else input_


_Text: TypeAlias = Annotated[str, BeforeValidator(_join_parts)]


class _Item(BaseModel):
    """A message, a tool call or a tool's output."""

    model_config = ConfigDict(strict=True)

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: _Text = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: _Text = ""

    def write_turn(self) -> str:
        speaker = f"{self.role or self.type} {self.name}".strip()
        return f"{speaker}: {self.content}{self.arguments}{self.input}{self.output}"


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Question(_Model):
    instructions: _Text
    name: str | None = None


class _Predicate(_Question):
    type: Literal["predicate"]

    def list_options(self) -> list[Option]:
        return [(True, ""), (False, "")]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {"probability": probabilities[0]}


class _Option(_Model):
    value: str | bool
    description: str | None = None


class _Choice(_Question):
    type: Literal["choice"]
    choices: list[_Option] = Field(min_length=2, max_length=MAX_OPTIONS)

    def list_options(self) -> list[Option]:
        # Here true and "true" are two choices, where a field would take them for one.
        taken = {as_text(c.value) for c in self.choices if isinstance(c.value, bool)}
        return [
            (f"the word {c.value}" if c.value in taken else c.value, c.description or "")
            for c in self.choices
        ]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        pairs = zip(self.choices, probabilities, strict=True)
        return {
            "choice": self.choices[find_likeliest(probabilities)].value,
            "probabilities": [{"value": c.value, "probability": p} for c, p in pairs],
            "confidence": max(probabilities),
        }


class _Level(_Model):
    label: str
    description: str | None = None


class _Score(_Question):
    type: Literal["score"]
    levels: list[_Level] = Field(min_length=2, max_length=MAX_OPTIONS)

    def list_options(self) -> list[Option]:
        labels = number_if_repeated([level.label for level in self.levels])
        return [(label, self.levels[n].description or "") for n, label in enumerate(labels)]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {
            "score": expect_level(probabilities),
            "probabilities": [
                {"value": n, "label": level.label, "probability": probabilities[n]}
                for n, level in enumerate(self.levels)
            ],
            "confidence": max(probabilities),
        }


class OpenAIDecisionRequest(_Model):
    input: Annotated[list[_Item], BeforeValidator(_list_items), Field(min_length=1)]
    questions: list[Annotated[_Predicate | _Choice | _Score, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )
    model: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    safety_identifier: str | None = None


async def answer_openai(data: object, decide: Decide) -> dict[str, Any]:
    try:
        request = OpenAIDecisionRequest.model_validate(data)
    except ValidationError as error:
        raise InvalidRequestError(explain(error, data=data)) from None
    instructions = [item.content for item in request.input if item.role in _INSTRUCTING_ROLES]
    turns = [item for item in request.input if item.role not in _INSTRUCTING_ROLES]
    is_plain = [turn.role for turn in turns] == ["user"]
    context = turns[0].content if is_plain else "\n\n".join(turn.write_turn() for turn in turns)
    questions = {
        f"questions[{n}]": Question(question.instructions, question.list_options())
        for n, question in enumerate(request.questions)
    }
    answers = await ask(decide, "input", context, questions, "\n\n".join(instructions))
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
