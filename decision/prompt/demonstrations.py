"""Examples made from the schema alone, in which a value's description stands for a text.

Shown every value as an answer once, a model leans far less to the one that is listed first.
They are part of prompt version 2, so they never change.
"""

from collections.abc import Sequence
from typing import TypeAlias

from decision.schema.examples import Shot
from decision.schema.field import Field, list_cases
from decision.schema.order import scramble
from tokentree.threads import with_checkpoints
from treeserve_client.wire.response import Value

# Past these, a demonstration adds to the prompt and no longer to the accuracy.
_MAX_VALUES, _MAX_DEMONSTRATIONS = 32, 96
# With fewer, and nothing else to show, they only teach the model to say false.
_MIN_FLAGS_ALONE = 3
_NUM_FALSE, _NUM_PAIRS = 4, 2
_NOTHING, _UNRELATED = "N/A", "Something else."

_Pair: TypeAlias = tuple[str, tuple[str, ...]]
"""A text, and the value or labels that answer it."""


def make_demonstrations(fields: Sequence[Field]) -> dict[str, list[Shot]]:
    """By the name of a field. If there are too many, the fields that need the most go without."""
    flags = [_describe_flag(case) for case in list_cases(fields) if case.is_boolean]
    distinct = set(flags)
    wanted = {
        field.name: [
            shot
            for case in with_checkpoints(list_cases([field]))
            for shot in _demonstrate(case, distinct)
        ]
        for field in fields
        if _is_demonstrable(field)
    }
    if len(flags) < _MIN_FLAGS_ALONE and all(f.is_boolean for f in fields if f.name in wanted):
        return {}
    kept, room = {}, _MAX_DEMONSTRATIONS
    for name, shots in sorted(wanted.items(), key=lambda pair: len(pair[1])):
        if 1 < len(shots) <= room:
            kept[name], room = shots, room - len(shots)
    return kept


def _is_demonstrable(field: Field) -> bool:
    """A bare number is no text that it would be the answer to."""
    has_bare_numbers = any(case.numbers and not case.notes for case in list_cases([field]))
    return len(field.texts) <= _MAX_VALUES and not has_bare_numbers


def _demonstrate(field: Field, flags: set[str]) -> list[Shot]:
    notes = field.notes or [""] * len(field.texts)
    triples = zip(field.values, field.texts, notes, strict=True)
    pairs: list[_Pair] = [
        (note or _describe_value(field, value), (text,)) for value, text, note in triples
    ]
    if field.label_counts:
        pairs += _demonstrate_lengths(pairs, field.label_counts)
    elif field.is_boolean:
        pairs = (pairs if field.notes else []) + _demonstrate_flag(field, flags)
    given = {name: (text,) for name, text in field.conditions}
    return [Shot(context, given | {field.name: texts}) for context, texts in pairs]


def _demonstrate_flag(field: Field, flags: set[str]) -> list[_Pair]:
    """Most flags are false for most texts, also for those that another flag describes."""
    own = _describe_flag(field)
    others = sorted(flags - {own}, key=lambda other: scramble(field.name, other))
    true, false = [own], [_UNRELATED, *others][:_NUM_FALSE]
    if len(false) < _NUM_FALSE:
        true.append(_spell(field.name))
        false.append(_describe_value(field, False))
    by_text = {"true": [*dict.fromkeys(true)], "false": false}
    return [(context, (text,)) for text, contexts in by_text.items() for context in contexts]


def _demonstrate_lengths(singles: list[_Pair], counts: range) -> list[_Pair]:
    """Lists of no label, and of two."""
    singles = sorted(singles, key=lambda single: scramble(*single[1]))[: 2 * _NUM_PAIRS]
    shown: list[_Pair] = [(_NOTHING, ()), (_UNRELATED, ())]
    for (first, a), (second, b) in zip(singles[::2], singles[1::2], strict=False):
        shown.append((f"{first}. {second}", a + b))
    return [(context, texts) for context, texts in shown if len(texts) in counts]


def _describe_value(field: Field, value: Value) -> str:
    if isinstance(value, bool):
        return _describe_flag(field) if value else f"not {_spell(field.name)}"
    return _NOTHING if value is None else _spell(str(value))


def _describe_flag(field: Field) -> str:
    return field.description or field.question or _spell(field.name)


def _spell(name: str) -> str:
    return name.replace("_", " ")
