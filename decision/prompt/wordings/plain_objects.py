from decision.prompt.wordings.objects import ObjectWording
from decision.prompt.wordings.sentences import SentenceWording, write_sentences
from decision.prompt.wordings.spans import write_span_task
from decision.prompt.wordings.wording import TASK, join_paragraphs
from decision.schema.field import Field, is_phrase, list_cases

# Among more, a model that writes JSON begins a name of its own, and is led to the wrong value.
_MAX_JSON_VALUES = 32
_ASKED_TASK = "Answer for each field from the user's text, in JSON."
# A model tends to copy a phrase's first word from the text. Where no value is a phrase, this only
# does harm.
_PHRASE_EXAMPLE = (
    'Example with another schema. "animal": One of: "cat", "sea lion". "tool": One of: "hammer",'
    ' "spoon", null\nText: "A kitten asleep by the sea" gives {"animal": "cat", "tool": null},'
    ' because a kitten is a cat. That the text has the word "sea" does not make it about a sea'
    " lion."
)


class PlainObjectWording(ObjectWording):
    """Version 4's catalogue layout. It has demonstrations only if a request asks for them."""

    lean_probes = "own texts"
    demonstrates_by_default = False
    reads_into_phrases = True

    @property
    def message(self) -> str:
        has_sentences = any(map(self._is_answered_in_a_sentence, list_cases(self.fields)))
        return SentenceWording.message if has_sentences else super().message

    def write_replies(self, question: Field) -> list[str]:
        if self._is_answered_in_a_sentence(question):
            return write_sentences(question)
        return super().write_replies(question)

    def _is_answered_in_a_sentence(self, question: Field) -> bool:
        """Examples show the model JSON, and it keeps to that."""
        is_named = not (question.label_counts or question.numbers)
        is_shown = self.has_examples or self.demonstrated
        return len(question.texts) > _MAX_JSON_VALUES and is_named and not is_shown

    def write_task(self) -> str:
        has_phrase = any(is_phrase(value) for field in self.fields for value in field.values)
        task = TASK if self.fields else _ASKED_TASK
        task += f" {write_span_task(self.spans)}" if self.spans else ""
        return join_paragraphs(task, _PHRASE_EXAMPLE if has_phrase else "")
