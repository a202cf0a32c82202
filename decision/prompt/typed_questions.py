"""A schema's fields as a format's questions. Profiles rely on this wording never changing."""

from typing import Any

from decision.prompt.formats import TypedQuestion
from decision.prompt.wordings.wording import (
    bracket,
    describe,
    describe_conditions,
    join_paragraphs,
)
from decision.schema.field import BOOLEAN_TEXTS, Field
from decision.schema.order import Order
from treeserve_client.wire.request import DecisionRequest

_NULL_NOTE = "The text does not say"


class VerbatimRequest(DecisionRequest):
    """One from another SDK. A format reads its state and questions as they were sent."""

    state: Any
    questions: list[TypedQuestion]
    """One for each field, with its options in the same order."""

    @classmethod
    def of(
        cls, request: DecisionRequest, state: object, questions: list[TypedQuestion]
    ) -> "VerbatimRequest":
        keys: dict[str, Any] = {**dict(request), "state": state, "questions": questions}
        return cls.model_construct(**keys)


def ask(field: Field, order: Order, preface: str) -> tuple[TypedQuestion, list[int]]:
    """Also gives the index of the value that each of its options stands for."""
    text = join_paragraphs(preface, _write_question(field))
    notes = field.notes or [""] * len(field.texts)
    if field.is_boolean:
        indices = [field.texts.index(side) for side in BOOLEAN_TEXTS]
        sides = {field.texts[n]: notes[n] for n in indices if notes[n] and field.label is None}
        return TypedQuestion(field.name, "noul", text, sides or None), indices
    if len(field.values) == 1:
        # No format offers a lone option, but the field still needs its hidden state.
        return TypedQuestion(field.name, "noul", text, None), [0]
    indices = order.arrange(range(len(field.values)))
    options = {
        field.keys[n]: notes[n] or (_NULL_NOTE if field.values[n] is None else None)
        for n in indices
    }
    return TypedQuestion(field.name, "choice", text, options), indices


def _write_question(field: Field) -> str:
    subject = field.question or field.name + bracket(describe(field))
    subject += describe_conditions(field)
    if field.label is not None:
        return f"{subject}: does {field.label}{bracket(field.notes[0])} apply?"
    if field.question:
        return subject
    if field.is_boolean:
        return f"Is this true of the text: {subject}?"
    return f"Which option is right for {subject}?"
