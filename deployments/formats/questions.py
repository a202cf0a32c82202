"""What the formats share: questions that neither their ids nor each other can affect."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from more_itertools import chunked

from decision.prompt.formats import TypedQuestion
from decision.prompt.typed_questions import VerbatimRequest
from tokentree.tasks import map_concurrently
from treeserve_client.wire.contexts import Context, ImageUrl, Piece, join_texts
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.limits import MAX_FIELDS, MAX_IMAGES
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse, Result

MAX_QUESTIONS = 400
MAX_OPTIONS = 255

Decide: TypeAlias = Callable[[DecisionRequest], Awaitable[DecisionResponse]]
Option: TypeAlias = tuple[str | bool, str]
"""A value and its description."""


class Question(NamedTuple):
    text: str
    options: Sequence[Option]
    verbatim: TypedQuestion
    """For a model with a format of its own."""


@dataclass(frozen=True)
class Answers:
    model: str
    probabilities: list[list[float]]
    """For each question, of each option."""
    input_tokens: int
    cached_tokens: int


async def ask(
    decide: Decide,
    key: str,
    pieces: Sequence[Piece],
    state: object,
    questions: Sequence[Question],
    options: Mapping[str, Any],
) -> Answers:
    """`state` is the context for a model with a format of its own, unless `pieces` has images.

    `options` are keys of a decision. Errors call the context `key`.
    """
    context = _write_context(key, pieces)
    body = {"contexts": [context], "layout": "question", **options}
    requests = [_make_request(body, state, own) for own in chunked(questions, MAX_FIELDS)]
    try:
        responses = await map_concurrently(decide, requests, len(requests))
    except InvalidRequestError as error:
        message = error.message.replace("contexts[0]", key, 1).removeprefix("schema field ")
        raise DecisionError.of(
            error.code, message.removesuffix(", or set chunk_tokens or truncate")
        ) from None
    results = [result for r in responses for result in r.results if isinstance(result, Result)]
    fields = [field for result in results for field in result.fields.values()]
    return Answers(
        responses[0].model,
        [list((field.probabilities or {}).values()) for field in fields],
        sum(r.usage.prompt_tokens + r.usage.scored_rows for r in responses),
        sum(r.usage.cached_tokens for r in responses),
    )


def is_vendors_model(name: str) -> bool:
    """What the SDKs send by default, or must be given. It stands for the served model."""
    return name == "any" or name.startswith(("jev", "gpt-", "rerank-", "jina-"))


def number_if_repeated(labels: Sequence[str]) -> list[str]:
    """The levels of a scale are scored by their words, which then have to differ."""
    if len(set(labels)) == len(labels):
        return list(labels)
    return [f"{level}: {label}" for level, label in enumerate(labels)]


def find_likeliest(probabilities: Sequence[float]) -> int:
    return probabilities.index(max(probabilities))


def expect_level(probabilities: Sequence[float]) -> float:
    return sum(level * probability for level, probability in enumerate(probabilities))


def _make_request(
    body: dict[str, Any], state: object, questions: list[Question]
) -> DecisionRequest:
    schema = {question.verbatim.name: _write_spec(question) for question in questions}
    checked = DecisionRequest.from_data(body | {"schema": schema})
    return VerbatimRequest.of(checked, state, [question.verbatim for question in questions])


def _write_context(key: str, pieces: Sequence[Piece]) -> Context:
    if (count := sum(isinstance(piece, ImageUrl) for piece in pieces)) > MAX_IMAGES:
        raise InvalidRequestError(f"{key} has {count:,} images; the limit is {MAX_IMAGES}")
    if not count:
        return "".join(map(str, pieces))
    return [
        {"type": "text", "text": piece.strip()}
        if isinstance(piece, str)
        else {"type": "image_url", "image_url": piece.url}
        for piece in join_texts(pieces)
        if not (isinstance(piece, str) and piece.isspace())
    ]


def _write_spec(question: Question) -> dict[str, Any]:
    choices = [{"value": value, "description": note} for value, note in question.options]
    return {"choices": choices, "question": question.text or "Which of these is right?"}
