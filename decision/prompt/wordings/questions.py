from collections.abc import Iterator

from decision.prompt.wordings.wording import (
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
from decision.schema.field import Field

_TASK = (
    "Answer the question about the user's text with the allowed value that matches the text best."
)
_BOOLEANS = "Yes", "No"


class QuestionWording(Wording):
    """The question layout. Nothing before the context speaks of the fields, except examples."""

    message = 'Text: "{context}"\n\nQuestion:'
    closing = "\n\nWhich allowed value matches this text best?"
    """Ends the user's message, after the question."""

    def write_system(self, instructions: str) -> str:
        return join_paragraphs(instructions, _TASK)

    def write_question(self, question: Field) -> str:
        title = question.question or escape(question.name) + bracket(describe(question))
        title += describe_conditions(question)
        if question.label is None:
            return f" {title}\nAllowed values: {self.list_values(reword(question, _BOOLEANS))}"
        label = question.label + bracket(question.notes[0])
        return f" {title}: does {label} apply?\nAllowed values: {', '.join(_BOOLEANS)}"

    def write_replies(self, question: Field) -> list[str]:
        start = "" if question.is_boolean else "The best match is "
        return end_sentences(start, reword(question, _BOOLEANS).texts)

    def write_turns(self, shot: Shot) -> Iterator[tuple[str, str]]:
        """One at a time, as each repeats the context."""
        start = self.message.format(context=shot.context)
        for question, n in self.list_answered(shot):
            message = start + self.write_question(question) + self.closing
            yield message, self.write_replies(question)[n]
