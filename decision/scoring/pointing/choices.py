"""Chooses among options that one context alone has."""

import json
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from decision.prompt.wordings.wording import bracket
from decision.schema.field import Field, RowChoices
from decision.schema.order import scramble
from decision.schema.values import ValueSpec
from decision.scoring.pointing.asker import Asker, OwnBranch, Search, weigh, write_json
from treeserve_client.wire.contexts import Context, ContextError, mend_surrogates, write_value
from treeserve_client.wire.errors import explain, quote
from treeserve_client.wire.limits import MAX_VALUES
from treeserve_client.wire.response import FieldAnswer, Value

# A longer value is given a label, as its first words say little about which one the model means.
_MAX_SPELT_CHARACTERS = 80
# A model favours labels by their place. So few long options each get every place.
_MAX_ROTATED = 3


class Option(NamedTuple):
    value: Value
    note: str = ""
    bias: float = 0
    """Added to its log-probability."""

    @property
    def key(self) -> str:
        return self.value if isinstance(self.value, str) else write_json(self.value)


def read_options(context: Context, key: str) -> list[Option]:
    """In the order given. Raises `ContextError`."""
    if not isinstance(context, dict) or context.get(key) in (None, ""):
        raise ContextError(f"must be a record with its choices under {quote(key)}")
    given: Any = context[key]
    if isinstance(given, str):  # as a cell of a CSV file holds them
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if not (isinstance(given, list | dict) and 1 <= len(given) <= MAX_VALUES):
        raise ContextError(f"must have a list of 1 to {MAX_VALUES:,} choices under {quote(key)}")
    try:
        choices, _ = ValueSpec.model_validate({"choices": given}).expand()
    except ValueError as error:
        problem = explain(error) if isinstance(error, ValidationError) else error
        raise ContextError(f"has wrong choices under {quote(key)}: {problem}") from None
    return [Option(json.loads(mend_surrogates(t)), mend_surrogates(n)) for t, n in choices]


def count_orders(options: Sequence[Option]) -> int:
    return len(options) if _need_labels(options) and len(options) <= _MAX_ROTATED else 1


def choose_in_row(asker: Asker, field: Field, given: list[Option]) -> Search[FieldAnswer]:
    """They are shown in an order of ours. Equal options share their probability."""
    assert isinstance(field.pointer, RowChoices)
    by_key = {own.key: own for own in sorted(given, key=repr)}
    if _need_labels(options := list(by_key.values())):
        options.sort(key=lambda own: scramble(own.key))
    else:
        options.sort(key=lambda own: (own.key.casefold(), own.key))
    if field.pointer.is_nullable and "null" not in by_key:
        options.append(Option(None))
    answer = yield from choose(asker, field, options)

    assert answer.probabilities
    keys = [own.key for own in given]
    chosen = max(options, key=lambda own: answer.probabilities[own.key])  # type: ignore[index]
    copies = [index for index, key in enumerate(keys) if key == chosen.key]
    return answer.model_copy(
        update={
            "index": next(iter(copies), None),
            "probability": answer.probability / max(1, len(copies)),
            "probabilities": dict.fromkeys(keys, 0) | answer.probabilities,
        }
    )


def choose(asker: Asker, field: Field, options: Sequence[Option]) -> Search[FieldAnswer]:
    """Their keys differ."""
    if _need_labels(options):
        offered = [own for own in options if own.value is not None]
        shifts = range(count_orders(offered))
        nulls = [own for own in options if own.value is None]
        orders = [[*offered[shift:], *offered[:shift], *nulls] for shift in shifts]
        branches = [_ask_by_label(asker, field, order) for order in orders]
    else:
        orders, branches = [[*options]], [_ask_by_value(asker, field, options)]
    by_order = yield from weigh(branches)

    totals = {own.key: own.bias for own in options}
    for order, weighed in zip(orders, by_order, strict=True):
        for option, logprob in zip(order, np.log(weighed.probabilities + 1e-30), strict=True):
            totals[option.key] += logprob / len(orders)
    # A lean for a place is a factor, which the geometric mean takes out.
    chances = np.exp([*totals.values()])
    chances /= chances.sum()
    return FieldAnswer(
        value=options[int(chances.argmax())].value,
        probability=float(chances.max()),
        probabilities=dict(zip(totals, chances.tolist(), strict=True)),
        scored_nodes=sum(own.num_nodes for own in by_order),
        tree=True,
        label_mass=by_order[0].label_mass,
    )


def _need_labels(options: Sequence[Option]) -> bool:
    return any(len(own.key) > _MAX_SPELT_CHARACTERS or "\n" in own.key for own in options)


def _write_title(field: Field) -> str:
    return f"{write_json(field.name)}: {field.question or field.description}".strip()


def _ask_by_value(asker: Asker, field: Field, options: Sequence[Option]) -> OwnBranch:
    listed = ", ".join(write_json(own.value) + bracket(own.note) for own in options)
    question = f"{_write_title(field)} One of: {listed}"
    return asker.ask(question, field.name, [own.value for own in options])


def _ask_by_label(asker: Asker, field: Field, options: Sequence[Option]) -> OwnBranch:
    fits_letters = len(options) <= len(ascii_uppercase)
    labels = ascii_uppercase if fits_letters else map(str, range(1, len(options) + 1))
    pairs = list(zip(labels, options, strict=False))
    texts = [
        f"Option {label}:\n{write_value(own.value) or 'None of these'}{bracket(own.note)}"
        for label, own in pairs
    ]
    title = _write_title(field)
    allowed = ", ".join(f'"{label}"' for label, _ in pairs)
    question = "\n\n".join([title, *texts, f"{title} One of: {allowed}"])
    return asker.ask(question, field.name, [label for label, _ in pairs])
