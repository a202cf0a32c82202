"""How the model is told of a span. This is part of prompt version 4."""

from decision.prompt.wordings.wording import escape
from decision.schema.field import Field, SpanSpec

SPAN_TASK = (
    "Where a field asks for a quote, copy only the words that give it, exactly as the text has"
    " them."
)


def write_span_entry(field: Field) -> str:
    span = field.pointer
    assert isinstance(span, SpanSpec)
    title = f'"{escape(field.name)}": {field.question or field.description}'.strip()
    where = "the text" if span.source is None else escape(span.source)
    if span.is_list:
        return f"{title} A list of quotes from {where}"
    return f"{title} A quote from {where}{', or null if it has none' * span.is_nullable}"
