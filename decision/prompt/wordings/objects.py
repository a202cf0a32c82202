import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from decision.prompt.demonstrations import make_demonstrations
from decision.prompt.wordings.spans import write_span_entry
from decision.prompt.wordings.wording import (
    TASK,
    LeanProbes,
    Wording,
    describe,
    escape,
    join_paragraphs,
)
from decision.schema.examples import Shot
from decision.schema.field import Field, list_cases

_PLAIN_WORDS = re.compile(r'"\w+([ -]\w+)*"')


class ObjectWording(Wording):
    """Version 2's catalogue layout, in which each answer begins a JSON object."""

    lean_probes: ClassVar[LeanProbes] = "fixed texts"

    @property
    def message(self) -> str:
        return 'Text: "{context}"'

    def write_system(self, instructions: str) -> str:
        catalogue = "\n".join(
            [*map(self._write_entry, self.fields), *map(write_span_entry, self.spans)]
        )
        return join_paragraphs(instructions, self.write_task(), catalogue)

    def write_task(self) -> str:
        return TASK

    def list_questions(self) -> list[Field]:
        """A list is also asked how it begins, as a small model says yes to almost any label."""
        lists = [case for case in list_cases(self.fields) if case.label_counts]
        return super().list_questions() + lists

    def write_replies(self, question: Field) -> list[str]:
        given = [(name, self._spell(name, text)) for name, text in question.conditions]
        start = "{" + _write_members([*given, (question.name, "")])
        if question.label is not None:
            return [f"{start}{{{question.label}: {text}}}" for text in question.texts]
        if question.label_counts:
            alone = [self._spell_list(question.name, [text]) for text in question.texts]
            followed = [f"{start}{text.removesuffix(']')}," for text in alone]
            return [*(f"{start}{text}}}" for text in alone), *followed, f"{start}[]}}"]
        return [f"{start}{self._spell(question.name, text)}}}" for text in question.texts]

    def write_turns(self, shot: Shot) -> list[tuple[str, str]]:
        members = [
            (
                name,
                self._spell_list(name, texts)
                if name in self._list_names
                else self._spell(name, texts[0]),
            )
            for name, texts in shot.answers.items()
        ]
        return [(self.message.format(context=shot.context), f"{{{_write_members(members)}}}")]

    def list_demonstrations(self) -> dict[str, list[Shot]]:
        return make_demonstrations(self.fields)

    @cached_property
    def _list_names(self) -> set[str]:
        return {field.name for field in (*self.fields, *self.spans) if field.is_list}

    def _spell(self, name: str, text: str) -> str:
        """After a quote, a word falls into pieces that mean little. After a space, it is one token.

        A model writes a bare word in JSON only where it has been shown one.
        """
        return text[1:-1] if name in self.demonstrated and _PLAIN_WORDS.fullmatch(text) else text

    def _spell_list(self, name: str, texts: Sequence[str]) -> str:
        gap = " " if texts and name in self.demonstrated else ""
        return f"[{gap}{', '.join(self._spell(name, text) for text in texts)}]"

    def _write_entry(self, field: Field) -> str:
        shared = describe(field) or field.question
        title = f'"{escape(field.name)}": {shared}'.strip()
        if not field.cases:
            return f"{title} {self._describe_values(field)}"
        lines = []
        for case in field.cases:
            own = "" if (about := describe(case)) in ("", shared) else f" {about}"
            given = _write_members(case.conditions)
            lines.append(f"- With {given}:{own} {self._describe_values(case)}")
        return "\n".join([title, *sorted(lines)])

    def _describe_values(self, field: Field) -> str:
        if field.label_counts:
            return f"Any of: {self.list_values(_sort_values(field))}"
        if field.is_boolean and not field.notes:
            return "true or false"
        if field.step and len(field.numbers) > 1:
            low, high = (field.texts[field.numbers[end][1]] for end in (0, -1))
            step = "" if field.step == "1" else f" in steps of {field.step}"
            return f"A number from {low} to {high}{step}{', or null' * (None in field.values)}"
        return f"One of: {self.list_values(_sort_values(field))}"


def _sort_values(field: Field) -> Field:
    """So that no answer depends on the order in which a schema happens to list them."""
    numbers = {index: number for number, index in field.numbers}
    order = sorted(
        range(len(field.texts)),
        key=lambda n: (numbers.get(n, math.inf), field.texts[n].casefold(), field.texts[n]),
    )
    texts, notes = ([own[n] for n in order if own] for own in (field.texts, field.notes))
    return replace(field, texts=tuple(texts), notes=tuple(notes))


def _write_members(members: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f'"{escape(name)}": {text}' for name, text in members)
