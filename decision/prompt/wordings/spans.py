"""How the model is told of a span. This is part of prompt version 4."""

from collections.abc import Sequence

from decision.prompt.wordings.wording import escape
from decision.schema.field import Field, SpanSpec

# A span that may be longer is called a quote. That word makes a model copy whole sentences.
_MAX_PHRASE_WORDS = 12
_BE_BRIEF = (
    "A value is only the name, number or few words that give the answer, and never a whole"
    " sentence. Copy it"
)
_COPY = (
    "exactly, in the text's own language. Never translate it. Many fields are not in the text:"
    " those are null."
)


def write_span_task(spans: Sequence[Field]) -> str:
    are_phrases = all(_is_phrase(_get_spec(field)) for field in spans)
    return f"{_BE_BRIEF if are_phrases else 'Copy each value'} {_COPY}"


def write_span_entry(field: Field) -> str:
    span = _get_spec(field)
    title = f'"{escape(field.name)}": {field.question or field.description}'.strip()
    where = "the text" if span.source is None else escape(span.source)
    if span.is_list:
        kinds = "names, numbers or short phrases" if _is_phrase(span) else "quotes"
        return f"{title} A list of {kinds} from {where}"
    kind = "name, number or short phrase" if _is_phrase(span) else "quote"
    return f"{title} A {kind} from {where}{', or null if it has none' * span.is_nullable}"


def _get_spec(field: Field) -> SpanSpec:
    assert isinstance(field.pointer, SpanSpec)
    return field.pointer


def _is_phrase(span: SpanSpec) -> bool:
    return (span.max_words or 0) <= _MAX_PHRASE_WORDS
