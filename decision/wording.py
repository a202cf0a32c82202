"""What the model is told. A released wording never changes: scores compare only within one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from decision.field import Field

_MAX_LISTED_NUMBERS = 12


@dataclass(frozen=True)
class Wording:
    """Format strings. Users' text is only ever an argument to them."""

    catalogue: str
    """The system message, from `fields` and `instructions`."""
    field: str
    """One of the `fields`, from `name`, `description` and `values`."""
    separator: str
    """Between listed values."""
    question: str
    """The user's message, from `context`."""
    answer: str
    """The start of the reply, from `name`, `value` and `end`. Something must follow the value."""

    def write_catalogue(self, fields: Sequence[Field], instructions: str) -> str:
        lines = [
            self.field.format(
                name=_escape(field.name),
                description=f" ({field.description})" if field.description else "",
                values=self._describe_values(field),
            )
            for field in fields
        ]
        return self.catalogue.format(
            fields="\n".join(lines), instructions=f"{instructions}\n\n" if instructions else ""
        )

    def write_answers(self, field: Field) -> list[str]:
        """One text for each value. None is a prefix of another."""
        texts = set(field.texts)
        # A full stop would make the answer 1 a prefix of the answer 1.5.
        end = "," if any(text.rpartition(".")[0] in texts for text in texts) else "."
        name = _escape(field.name)
        return [self.answer.format(name=name, value=text, end=end) for text in field.texts]

    def _describe_values(self, field: Field) -> str:
        if field.step and len(field.texts) > _MAX_LISTED_NUMBERS:
            return f"a number from {field.texts[0]} to {field.texts[-1]} in steps of {field.step}"
        return self.separator.join(field.texts)


def _escape(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


WORDINGS: Mapping[int, Wording] = {
    1: Wording(
        catalogue="{instructions}Classify the user's text. For each field, choose the allowed"
        " value that matches the text best.\n\n{fields}",
        field="Field {name}{description}. Allowed values: {values}",
        separator=", ",
        question='Text: "{context}"\n\nWhich allowed values match this text best?',
        answer="The best match for {name} is {value}{end}",
    ),
}
