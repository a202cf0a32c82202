"""Reads a request's examples against its fields."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from decision.schema.field import Field, SpanSpec, list_cases
from decision.schema.order import scramble
from tokentree.threads import with_checkpoints
from treeserve_client.wire.contexts import write_text
from treeserve_client.wire.errors import InvalidRequestError, quote, quote_first
from treeserve_client.wire.request import Example


class Shot(NamedTuple):
    """A text and its answer, as the model is shown them."""

    context: str
    answers: dict[str, tuple[str, ...]]
    """By the name of a field: the text of its value, or of each of its labels."""


def read_examples(examples: Sequence[Example], fields: Sequence[Field]) -> list[Shot]:
    by_name, shots = {field.name: field for field in fields}, []
    for index, example in enumerate(with_checkpoints(examples)):
        try:
            given = dict(_flatten(example.decision, "", by_name))
            shots.append(Shot(write_text(example.context), _read_answers(given, by_name)))
        except ValueError as error:
            raise InvalidRequestError(f"examples[{index}]: {error}") from None
    return shots


def shuffle(shots: Iterable[Shot]) -> list[Shot]:
    """Into an order that does not depend on the one in which they came."""
    return sorted(shots, key=lambda shot: (scramble(shot.context, *shot.answers), repr(shot)))


def find_contradiction(fields: Sequence[Field], known: Mapping[str, Any]) -> str | None:
    """Why no decision has these values, which are by name and may leave fields out."""
    for field in fields:
        if field.cases and field.name in known and not _is_allowed(field, known):
            parents = dict.fromkeys(c.name for case in field.cases for c in case.conditions)
            given = " and ".join(f"{quote(n)} is {quote(known[n])}" for n in parents if n in known)
            where = f"where {given}" if given else "at once"
            return f"{quote(field.name)} cannot be {quote(known[field.name])} {where}"
    return None


def _is_allowed(field: Field, known: Mapping[str, Any]) -> bool:
    value = known[field.name]
    wanted = {field.find(one) for one in (value if field.label_counts else [value])}
    possible = [case for case in field.cases if case.holds(known, is_partial=True)]
    if value in (None, []) and not any(case.holds(known) for case in possible):
        return True
    return any(wanted <= set(map(field.find, case.values)) for case in possible)


def _flatten(
    decision: Mapping[str, Any], prefix: str, fields: Mapping[str, Field]
) -> Iterator[tuple[str, Any]]:
    """Takes a result's nested `decision`, or the dotted names of its `fields`."""
    for key, value in decision.items():
        field = fields.get(name := prefix + key)
        if isinstance(value, dict) and any(other.startswith(f"{name}.") for other in fields):
            if field and field.is_presence:
                yield name, True
            yield from _flatten(value, f"{name}.", fields)
        elif field:
            yield name, False if field.is_presence and value is None else value
        else:
            raise ValueError(f"the schema has no field {quote(name)}")


def _read_answers(
    given: Mapping[str, Any], fields: Mapping[str, Field]
) -> dict[str, tuple[str, ...]]:
    answers, known = {}, dict[str, Any]()
    for name, field in fields.items():
        if name not in given:
            continue
        if isinstance(field.pointer, SpanSpec):
            answers[name] = _read_quotes(field, given[name])
            continue
        if field.pointer:
            raise ValueError(f"{quote(name)} has other choices in each row, so it takes no example")
        if field.label_counts and not isinstance(given[name], list):
            raise ValueError(f"{quote(name)} must be a list of labels")
        listed = given[name] if field.label_counts else [given[name]]
        indices = dict.fromkeys(_find(field, value) for value in listed)
        if field.label_counts and len(indices) not in (counts := field.label_counts):
            raise ValueError(f"{quote(name)} must have {counts[0]} to {counts[-1]} labels")
        values = [field.values[index] for index in indices]
        known[name] = values if field.label_counts else values[0]
        answers[name] = tuple(field.texts[index] for index in indices)
    if not answers:
        raise ValueError("its decision has no fields")
    if problem := find_contradiction(list(fields.values()), known):
        raise ValueError(problem)
    # A field that does not exist under these values is never asked, so it is not shown.
    return {
        name: texts
        for name, texts in answers.items()
        if any(case.holds(known, is_partial=True) for case in list_cases([fields[name]]))
    } or answers


def _read_quotes(field: Field, given: Any) -> tuple[str, ...]:
    quotes = given if field.is_list and isinstance(given, list) else [given]
    is_null = given is None and field.allows_null
    if field.is_list != isinstance(given, list) or not (
        is_null or all(isinstance(q, str) for q in quotes)
    ):
        raise ValueError(
            f"{quote(field.name)} must be a {'list of texts' if field.is_list else 'text'}"
        )
    return tuple(json.dumps(own, ensure_ascii=False) for own in quotes)


def _find(field: Field, value: Any) -> int:
    with suppress(KeyError, TypeError):
        return field.find(value)
    # JSON has one kind of number.
    for index, own in enumerate(field.values):
        if own == value and {type(own), type(value)} == {int, float}:
            return index
    listed = quote_first(field.values)
    raise ValueError(f"{quote(field.name)} has {quote(value)}, which is none of {listed}")
