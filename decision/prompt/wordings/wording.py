"""What every wording must write, and the phrases that they share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeAlias

from decision.schema.examples import Shot
from decision.schema.field import BOOLEAN_TEXTS, Field, list_cases, list_variables
from decision.schema.order import Order

LeanProbes: TypeAlias = Literal["fixed texts", "own texts"] | None

TASK = (
    "Classify the user's text. For each field, choose the allowed value that matches the text best."
)
"""Of the catalogue layout."""
_MAX_LISTED_NUMBERS = 12


@dataclass(frozen=True)
class Wording(ABC):
    """A *question* is what one branch of the tree asks: one case of a field, or one label of it."""

    fields: Sequence[Field]
    order: Order
    demonstrated: frozenset[str] = frozenset()
    """The fields whose demonstrations are in the prompt."""
    spans: Sequence[Field] = ()
    """They are not among `fields`, and only a catalogue of version 4 lists them."""
    has_examples: bool = False

    lean_probes: ClassVar[LeanProbes] = None
    """What the model's lean is measured on, if it is corrected."""
    demonstrates_by_default: ClassVar[bool] = True
    reads_into_phrases: ClassVar[bool] = False

    @property
    @abstractmethod
    def message(self) -> str:
        """The user's message, as a format string of `context`."""

    @abstractmethod
    def write_system(self, instructions: str) -> str: ...

    @abstractmethod
    def write_replies(self, question: Field) -> list[str]:
        """One for each value. None is a prefix of another."""

    @abstractmethod
    def write_turns(self, shot: Shot) -> Iterable[tuple[str, str]]:
        """An example, as users' messages with their replies."""

    def list_questions(self) -> list[Field]:
        return list_variables(list_cases(self.fields))

    def list_demonstrations(self) -> dict[str, list[Shot]]:
        """By the name of the field whose values they show."""
        return {}

    def list_answered(self, shot: Shot) -> list[tuple[Field, int]]:
        """The questions that an example answers, each with the index of its reply."""
        answered, known = [], {n: json.loads(t[0]) for n, t in shot.answers.items() if t}
        for field in (field for field in self.fields if field.name in shot.answers):
            values = [json.loads(text) for text in shot.answers[field.name]]
            possible = (c for c in list_cases([field]) if c.holds(known, is_partial=True))
            case = next((c for c in possible if all(v in c.values for v in values)), None)
            if case and case.label_counts:
                labels = zip(case.variables, case.values, strict=True)
                answered += [(label, int(value not in values)) for label, value in labels]
            elif case:
                answered.append((case, case.find(values[0])))
        return answered

    def list_values(self, field: Field) -> str:
        if field.step and len(field.texts) > _MAX_LISTED_NUMBERS:
            numbers = [text for text in field.texts if text != "null"]
            span = f"a number from {numbers[0]} to {numbers[-1]} in steps of {field.step}"
            return span if len(numbers) == len(field.texts) else f"{span}, null"
        notes = field.notes or [""] * len(field.texts)
        listed = [text + bracket(note) for text, note in zip(field.texts, notes, strict=True)]
        return ", ".join(listed if field.step else self.order.arrange(listed))


def describe(field: Field) -> str:
    if field.is_presence:
        return f"Whether the text has any. {field.description}".strip()
    return field.description


def describe_conditions(field: Field) -> str:
    conditions = " and ".join(f"{escape(name)} is {text}" for name, text in field.conditions)
    return f", if {conditions}" if conditions else ""


def end_sentences(start: str, texts: Sequence[str]) -> list[str]:
    # A full stop would make the answer 1 a prefix of the answer 1.5.
    known = set(texts)
    end = "," if any(text.rpartition(".")[0] in known for text in texts) else "."
    return [start + text + end for text in texts]


def reword(field: Field, booleans: tuple[str, str]) -> Field:
    """With these words for true and false."""
    if not field.is_boolean:
        return field
    return replace(field, texts=tuple(booleans[BOOLEAN_TEXTS.index(t)] for t in field.texts))


def escape(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def bracket(description: str) -> str:
    return f" ({description})" if description else ""


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
