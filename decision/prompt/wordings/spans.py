"""How the model is told of a span. This is part of prompt version 4."""

from decision.prompt.wordings.wording import escape
from decision.schema.field import Field, SpanSpec

SPAN_TASK = (
    "A quote has only the few words that give the answer, exactly as the text has them, in the"
    " text's own language. Never translate it. Many fields are not in the text: those are null."
)


def write_span_entry(field: Field) -> str:
    span = field.pointer
    assert isinstance(span, SpanSpec)
    title = f'"{escape(field.name)}": {field.question or field.description}'.strip()
    where = "the text" if span.source is None else escape(span.source)
    if span.is_list:
        return f"{title} A list of short quotes from {where}"
    return f"{title} A short quote from {where}{', or null if it has none' * span.is_nullable}"
