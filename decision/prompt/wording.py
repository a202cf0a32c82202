"""What the model is told. A released wording never changes: scores compare only within one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from decision.schema.field import BOOLEAN_TEXTS, Field

_MAX_LISTED_NUMBERS = 12


@dataclass(frozen=True)
class QuestionWording:
    """For the layout in which each field has a question of its own, after the context."""

    system: str
    """From `instructions`."""
    context: str
    """The start of the user's message, from `context`."""
    question: str
    """What follows it, from `question` and `values`."""
    label_question: str
    """The same for one label, from `question`, `label` and `values`."""
    closing: str
    """The end of the user's message."""
    answer: str
    booleans: tuple[str, str]
    """The words that are listed and scored for true and false."""
    boolean_answer: str


@dataclass(frozen=True)
class Wording:
    """Format strings. Users' text is only ever an argument to them."""

    catalogue: str
    """The system message, from `fields` and `instructions`."""
    field: str
    """One of the `fields`, from `name`, `description` and `values`."""
    labels_field: str
    """The same, if several values can apply."""
    presence: str
    """The description of an optional object, from its own `description`."""
    booleans: tuple[str, str]
    """How the catalogue lists true and false, unless they have descriptions."""
    separator: str
    """Between listed values."""
    question: str
    """The user's message, from `context`."""
    answer: str
    """The start of the reply, from `name`, `value` and `end`. Something must follow the value."""
    boolean_answer: str
    """The same for true or false."""
    label_answer: str
    """The same for one `label`."""
    questions: QuestionWording

    def write_catalogue(self, fields: Sequence[Field], instructions: str) -> str:
        lines = [
            (self.labels_field if field.label_counts else self.field).format(
                name=_escape(field.name),
                description=_bracket(self._describe(field) or field.question),
                values=self._describe_values(
                    field if any(field.notes) else _reword(field, self.booleans)
                ),
            )
            for field in fields
        ]
        return self.catalogue.format(fields="\n".join(lines), instructions=_above(instructions))

    def write_answers(self, variable: Field) -> list[str]:
        if variable.label is not None:
            return _write_answers(self.label_answer, variable)
        return _write_answers(self.boolean_answer if variable.is_boolean else self.answer, variable)

    def write_system(self, instructions: str) -> str:
        return self.questions.system.format(instructions=_above(instructions))

    def write_question(self, variable: Field) -> str:
        question = variable.question or _escape(variable.name) + _bracket(self._describe(variable))
        own = self.questions
        if variable.label is None:
            values = self._describe_values(_reword(variable, own.booleans))
            return own.question.format(question=question, values=values)
        label, values = (
            variable.label + _bracket(variable.notes[0]),
            self.separator.join(own.booleans),
        )
        return own.label_question.format(question=question, label=label, values=values)

    def write_replies(self, variable: Field) -> list[str]:
        """The answers to `write_question`."""
        own = self.questions
        answer = own.boolean_answer if variable.is_boolean else own.answer
        return _write_answers(answer, _reword(variable, own.booleans))

    def _describe(self, field: Field) -> str:
        if field.is_presence:
            return self.presence.format(description=field.description).strip()
        return field.description

    def _describe_values(self, field: Field) -> str:
        if field.step and len(field.texts) > _MAX_LISTED_NUMBERS:
            numbers = [text for text in field.texts if text != "null"]
            span = f"a number from {numbers[0]} to {numbers[-1]} in steps of {field.step}"
            return span if len(numbers) == len(field.texts) else f"{span}{self.separator}null"
        notes = field.notes or [""] * len(field.texts)
        listed = [text + _bracket(note) for text, note in zip(field.texts, notes, strict=True)]
        return self.separator.join(listed if field.step else field.order.arrange(listed))


def _write_answers(answer: str, variable: Field) -> list[str]:
    """One text for each value. None is a prefix of another."""
    texts = set(variable.texts)
    # A full stop would make the answer 1 a prefix of the answer 1.5.
    end = "," if any(text.rpartition(".")[0] in texts for text in texts) else "."
    name = _escape(variable.name)
    return [
        answer.format(name=name, label=variable.label, value=t, end=end) for t in variable.texts
    ]


def _reword(field: Field, booleans: tuple[str, str]) -> Field:
    if not field.is_boolean:
        return field
    return replace(field, texts=tuple(booleans[BOOLEAN_TEXTS.index(t)] for t in field.texts))


def _escape(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _bracket(description: str) -> str:
    return f" ({description})" if description else ""


def _above(instructions: str) -> str:
    return f"{instructions}\n\n" if instructions else ""


WORDINGS: Mapping[int, Wording] = {
    1: Wording(
        catalogue="{instructions}Classify the user's text. For each field, choose the allowed"
        " value that matches the text best.\n\n{fields}",
        field="Field {name}{description}. Allowed values: {values}",
        labels_field="Field {name}{description}. Any number of these can apply: {values}",
        presence="Whether the text has any. {description}",
        booleans=("true if this describes the text", "false if not"),
        separator=", ",
        question='Text: "{context}"\n\nWhich allowed values match this text best?',
        answer="The best match for {name} is {value}{end}",
        boolean_answer="With true or false: {name} = {value}{end}",
        label_answer="For {name}, with true or false: {label} = {value}{end}",
        questions=QuestionWording(
            system="{instructions}Answer the question about the user's text with the allowed"
            " value that matches the text best.",
            context='Text: "{context}"\n\nQuestion:',
            question=" {question}\nAllowed values: {values}",
            label_question=" {question}: does {label} apply?\nAllowed values: {values}",
            closing="\n\nWhich allowed value matches this text best?",
            answer="The best match is {value}{end}",
            booleans=("Yes", "No"),
            boolean_answer="{value}{end}",
        ),
    ),
}
