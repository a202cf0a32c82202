from decision.prompt.wordings.wording import (
    TASK,
    Wording,
    bracket,
    describe,
    describe_conditions,
    end_sentences,
    escape,
    join_paragraphs,
    reword,
)
from decision.schema.examples import Shot
from decision.schema.field import Field, list_cases

_BOOLEANS = "true if this describes the text", "false if not"


class SentenceWording(Wording):
    """Version 1's catalogue layout, in which each answer is a sentence."""

    message = 'Text: "{context}"\n\nWhich allowed values match this text best?'

    def write_system(self, instructions: str) -> str:
        catalogue = "\n".join(map(self._write_entry, list_cases(self.fields)))
        return join_paragraphs(instructions, TASK, catalogue)

    def write_replies(self, question: Field) -> list[str]:
        return write_sentences(question)

    def write_turns(self, shot: Shot) -> list[tuple[str, str]]:
        replies = [self.write_replies(question)[n] for question, n in self.list_answered(shot)]
        return [(self.message.format(context=shot.context), "\n".join(replies))]

    def _write_entry(self, field: Field) -> str:
        title = escape(field.name) + bracket(describe(field) or field.question)
        kind = "Any number of these can apply" if field.label_counts else "Allowed values"
        values = self.list_values(field if any(field.notes) else reword(field, _BOOLEANS))
        return f"Field {title}{describe_conditions(field)}. {kind}: {values}"


def write_sentences(question: Field) -> list[str]:
    """One for each value."""
    name = escape(question.name)
    start = f"The best match for {name} is "
    if question.label is not None:
        start = f"For {name}, with true or false: {question.label} = "
    elif question.is_boolean:
        start = f"With true or false: {name} = "
    given = [f"The best match for {escape(n)} is {text}. " for n, text in question.conditions]
    return end_sentences("".join(given) + start, question.texts)
