"""Fields that depend on others, by `depends_on` or in a union. Failures are `ValueError`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from decision.schema.dialects import Spec
from decision.schema.field import Condition, Field
from decision.schema.shapes import get_properties
from decision.schema.values import check_distinct
from treeserve_client.wire.errors import quote


def order_by_parent(specs: Mapping[str, Any]) -> list[str]:
    """The names, each after the one that it depends on. Some JSON writers sort their keys."""
    ordered: dict[str, None] = {}
    for first in specs:
        chain: list[str] = []
        name: object = first
        while isinstance(name, str) and name in specs and name not in [*chain, *ordered]:
            chain.append(name)
            name = specs[name].get("depends_on") if isinstance(specs[name], Mapping) else None
        ordered |= dict.fromkeys(reversed(chain))
    return list(ordered)


def find_tag(
    variants: Sequence[Spec], read_tag: Callable[[object], list[str]]
) -> tuple[str, dict[str, list[Spec]]]:
    """The member that tells objects apart, and for each of its values those that have it.

    They come without that member. zod names no discriminator, so any member may serve.
    """
    hints = [variant.get("discriminator") for variant in variants]
    members = list(map(get_properties, variants))
    named = [str(hint.get("propertyName")) for hint in hints if isinstance(hint, Mapping)]
    for name in dict.fromkeys([*named, *members[0]]):
        texts = [read_tag(own[name]) if name in own else [] for own in members]
        if not all(texts) or len(set(map(frozenset, texts))) == 1:
            continue
        groups: dict[str, list[Spec]] = {}
        for variant, own, tags in zip(variants, members, texts, strict=True):
            rest = {"properties": {k: v for k, v in own.items() if k != name}, "required": []}
            for text in tags:
                groups.setdefault(text, []).append(variant | rest)
        return name, groups
    raise ValueError(
        "a union of objects needs a discriminator: a member that each has, with its own constant"
    )


def merge_cases(
    cases: Sequence[Field], sizes: Mapping[tuple[str, tuple[Condition, ...]], int]
) -> Field:
    """One field with the values of all. `sizes` counts the values of every field's cases."""
    first = cases[0]
    if not first.conditions:
        return first
    if len({(case.label_counts is None, case.is_presence) for case in cases}) > 1:
        raise ValueError(
            "is a list, an optional object or a single value in some variants but not in all:"
            f" give each kind another name than {quote(first.path[-1])}"
        )
    # The cases exclude each other, so they leave no gap if their shares make a whole.
    shares = (
        math.prod(Fraction(1, sizes[c.name, own[:n]]) for n, c in enumerate(own))
        for own in (case.conditions for case in cases)
    )
    texts = {
        (type(value), value): text
        for case in cases
        for value, text in zip(case.values, case.texts, strict=True)
    }
    if sum(shares) < 1 and not first.label_counts:
        texts[type(None), None] = "null"
    merged = replace(
        first,
        texts=tuple(texts.values()),
        description=first.description if len({c.description for c in cases}) == 1 else "",
        notes=(),
        step=None,
        label_counts=first.label_counts and range(len(texts) + 1),
        cases=tuple(cases),
        conditions=(),
    )
    check_distinct(merged.values, merged.keys)
    return merged
