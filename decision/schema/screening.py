"""What the parts of a long context are asked, to find those that answer."""

from collections.abc import Sequence

from decision.schema.field import BOOLEAN_TEXTS, Field, SpanSpec, find_root
from treeserve_client.wire.request import DecisionRequest


class Screening(DecisionRequest):
    """No caller can send one."""

    roots: frozenset[str] | None = None
    """If given, only these fields are asked, with those that depend on them."""

    def choose_fields(self, fields: Sequence[Field]) -> tuple[Field, ...]:
        asked = (own for own in fields if self.roots is None or find_root(own) in self.roots)
        return tuple(map(screen, asked))


def screen(field: Field) -> Field:
    """A span becomes a boolean, which ranks long texts better and costs less."""
    if not isinstance(field.pointer, SpanSpec) or field.is_list:
        return field
    if field.pointer.pattern and not field.allows_null:
        return field  # it must end in a window that has a match, whatever the model thinks
    subject = field.question or field.description or field.name
    verb = "answers the question" if subject.endswith(("?", "？")) else "gives"  # noqa: RUF001
    description = f'Whether the text {verb} "{subject}"'
    return Field(field.path, BOOLEAN_TEXTS, description)
