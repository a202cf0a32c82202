"""TypeSafe's `POST /v1/systemone`."""

import re
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, ValidationError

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
from treeserve_client.wire.errors import DecisionError, InvalidRequestError, explain, quote
from treeserve_client.wire.input_model import RequestModel
from treeserve_client.wire.limits import MAX_IMAGES

PATH = "/v1/systemone"
_Content: TypeAlias = str | dict[str, Any] | list[Any]
_Placeholder: TypeAlias = Annotated[str, Field(min_length=1, max_length=256)]


class MalformedBodyError(InvalidRequestError):
    code = 422


class _Question(RequestModel):
    instructions: _Content | None = None


class _Noul(_Question):
    type: Literal["noul"]
    criteria: dict[Literal["true", "false"], _Content | None] | None = None

    def list_options(self) -> list[Option]:
        criteria = self.criteria or {}
        return [
            (True, write_value(criteria.get("true"))),
            (False, write_value(criteria.get("false"))),
        ]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {"noul": probabilities[0]}


class _Choice(_Question):
    type: Literal["choice"]
    criteria: dict[str, _Content | None] = Field(min_length=1, max_length=MAX_OPTIONS)

    def list_options(self) -> list[Option]:
        return [(name, write_value(description)) for name, description in self.criteria.items()]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        chance = 1 / len(probabilities)
        return {
            "choice": list(self.criteria)[find_likeliest(probabilities)],
            "probabilities": dict(zip(self.criteria, probabilities, strict=True)),
            "confidence": _gain(1 - max(probabilities), 1 - chance),
        }


class _Score(_Question):
    type: Literal["score"]
    criteria: list[_Content] = Field(min_length=1, max_length=MAX_OPTIONS)

    def list_options(self) -> list[Option]:
        return [(label, "") for label in number_if_repeated([*map(write_value, self.criteria)])]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        levels, mode = range(len(probabilities)), find_likeliest(probabilities)
        spread = sum(probabilities[level] * abs(level - mode) for level in levels)
        uniform_spread = sum(abs(level - levels[-1] / 2) for level in levels) / len(levels)
        return {
            "score": expect_level(probabilities),
            "legend": {str(level): self.criteria[level] for level in levels},
            "probabilities": {str(level): probabilities[level] for level in levels},
            "confidence": _gain(spread, uniform_spread),
        }


class _Asset(RequestModel):
    type: Literal["image"] | None = None
    data_base64: str

    def as_image(self) -> ImageUrl:
        return ImageUrl(f"data:;base64,{self.data_base64}")


class SystemOneRequest(RequestModel):
    """Unknown keys are ignored, as the format asks."""

    state: _Content
    questions: dict[str, Annotated[_Noul | _Choice | _Score, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )
    model: str | None = None
    assets: Annotated[dict[_Placeholder, _Asset], Field(max_length=MAX_IMAGES)] | None = None

    def list_pieces(self) -> list[Piece]:
        """The state, with each asset in the places that name it."""
        text = write_value(self.state)
        if not self.assets:
            return [text]
        spell = str if isinstance(self.state, str) else _escape
        images = {spell(name): asset.as_image() for name, asset in self.assets.items()}
        pattern = "|".join(map(re.escape, sorted(images, key=len, reverse=True)))
        pieces = re.split(f"({pattern})", text)
        if unused := [name for name in self.assets if spell(name) not in pieces[1::2]]:
            raise InvalidRequestError(
                f"assets: the state does not hold {quote(unused[0])}. This server shows images"
                " only there, and not in a question"
            )
        return [images[piece] if n % 2 else piece for n, piece in enumerate(pieces)]


async def answer_system_one(data: object, decide: Decide) -> dict[str, Any]:
    try:
        request = SystemOneRequest.model_validate(data)
    except ValidationError as error:
        raise MalformedBodyError(explain(error)) from error
    questions = [
        Question(
            write_value(sent.instructions),
            sent.list_options(),
            TypedQuestion(f"questions.{id_}", sent.type, sent.instructions, sent.criteria),
        )
        for id_, sent in request.questions.items()
    ]
    pieces, options = request.list_pieces(), {"model": request.model}
    answers = await ask(decide, "state", pieces, request.state, questions, options)
    pairs = zip(request.questions.items(), answers.probabilities, strict=True)
    return {
        "model": answers.model,
        "answers": {id_: {"type": q.type} | q.answer(chances) for (id_, q), chances in pairs},
        "usage": {"input_tokens": answers.input_tokens, "output_tokens": 0},
    }


def describe_error(error: DecisionError) -> dict[str, Any]:
    if not isinstance(error, MalformedBodyError):
        return {"detail": {"error_type": error.type, "message": error.message}}
    if not isinstance(error.__cause__, ValidationError):
        return {"detail": [{"loc": ["body"], "msg": error.message, "type": "json_invalid"}]}
    problems = error.__cause__.errors(include_input=False)[:20]
    return {
        "detail": [
            {"loc": ["body", *p["loc"]], "msg": p["msg"], "type": p["type"]} for p in problems
        ]
    }


def _escape(text: str) -> str:
    """As it reads inside a JSON string."""
    return write_value([text])[2:-2]


def _gain(doubt: float, uniform_doubt: float) -> float:
    """The format's confidence: 1 with no doubt, and 0 with that of equal probabilities."""
    return min(1.0, max(0.0, 1 - doubt / uniform_doubt)) if uniform_doubt else 1.0
