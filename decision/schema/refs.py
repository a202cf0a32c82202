"""JSON Schema's ways of composing: references, `allOf` and unions. Failures are `ValueError`."""

from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from typing import Any

from referencing import Anchor, Registry, Specification
from referencing.exceptions import Unresolvable

from decision.schema.dialects import Spec, allows_nothing, list_types, translate
from tokentree.threads import checkpoint
from treeserve_client.wire.errors import quote
from treeserve_client.wire.limits import MAX_NESTING

# References multiply a small body's work. A step is one schema, or as much other work.
_MAX_STEPS = 2**16
# Every member is answered, and no other, so two of these cannot conflict.
_OVERRIDDEN = {"description", "additionalProperties", "unevaluatedProperties", "x-nullable"}


class Resolver:
    def __init__(self, root: Mapping[str, Any]) -> None:
        # The library's own dialects expect a valid schema of one draft, and count no steps.
        dialect = Specification[Any](  # type: ignore[call-arg]
            name="any draft",
            id_of=_find_id,
            subresources_of=self._list_subschemas,
            anchors_in=_list_anchors,
            maybe_in_subresource=lambda segments, resolver, subresource: resolver,
        )
        self._root = dialect.create_resource(root)
        # It is given no way to retrieve, so nothing is ever fetched.
        self._registry = Registry[Any]().with_resource("", self._root)
        self._num_steps = 0

    def alternatives(self, raw: object, depth: int = 0) -> Iterator[Spec]:
        """Each spec that `raw` is a union of, with its references followed."""
        spec = self.resolve(raw, depth)
        keyword = next((key for key in ("anyOf", "oneOf") if key in spec), None)
        if keyword is None:
            if not allows_nothing(spec):
                yield spec
            return
        options = spec.pop(keyword)
        if not isinstance(options, list) or not options:
            raise ValueError(f"{keyword} must be a list of schemas")
        spec.pop("description", None)
        for option in options:
            for alternative in self.alternatives(option, depth + 1):
                if "discriminator" in spec:  # that of a union within this one comes second
                    alternative.pop("discriminator", None)
                yield alternative if is_null(alternative) else self._merge(alternative, spec)

    def resolve(self, raw: object, depth: int = 0) -> Spec:
        """`raw` without annotations, and with what it refers to merged in."""
        raw = {"not": {}} if raw is False else raw
        if not isinstance(raw, Mapping):
            raise ValueError('must be an object, such as {"type": "boolean"}')
        self.spend(1 + len(raw) // 16)
        if depth > MAX_NESTING:
            raise ValueError("refers to itself, or is nested too deeply, so it is not finite")
        self._spend_on(spec := translate(raw))
        parts = spec.pop("allOf", [])
        if not isinstance(parts, list):
            raise ValueError("allOf must be a list of schemas")
        if "$ref" in spec:
            parts = [*parts, self._follow(spec.pop("$ref"))]
        parts = [self.resolve(part, depth + 1) for part in parts]
        descriptions = [own["description"] for own in (spec, *parts) if "description" in own]
        merged = reduce(self._merge, [*parts, spec])
        return merged | {"description": descriptions[0]} if descriptions else merged

    def spend(self, num_steps: int) -> None:
        checkpoint()
        self._num_steps += num_steps
        if self._num_steps > _MAX_STEPS:
            raise ValueError(f"the schema's references expand to over {_MAX_STEPS:,} parts")

    def _spend_on(self, spec: Spec) -> None:
        """Its members and values are read once for each reference to it."""
        sizes = (len(value) for value in spec.values() if isinstance(value, dict | list))
        self.spend((len(spec) + sum(sizes)) // 256)

    def _follow(self, reference: object) -> object:
        """A pointer counts from the root, even inside a part that has an id."""
        if not isinstance(reference, str) or reference.count("/") > MAX_NESTING:
            raise ValueError(f"$ref {quote(reference)} must point into this schema, from #")
        self.spend(len(reference) // 256)
        is_pointer = reference.split("/", 1)[0] == "#"
        registry, base = (self._registry, "") if is_pointer else (self._named, self._root.id())
        try:
            # The library would unquote a slash in a name before it splits the pointer.
            return registry.resolver(base or "").lookup(reference.replace("%2F", "~1")).contents
        except (Unresolvable, LookupError, TypeError, ValueError):
            problem = "points to nothing" if is_pointer else "must point into this schema"
            raise ValueError(f"$ref {quote(reference)} {problem}") from None

    @cached_property
    def _named(self) -> Registry[Any]:
        """With every part that has an id or an anchor."""
        return self._registry.crawl()  # type: ignore[no-any-return]

    def _list_subschemas(self, schema: Mapping[str, Any]) -> Iterator[Spec]:
        children = [schema.get("items")]
        for key in ("properties", "$defs", "definitions", "allOf", "anyOf", "oneOf"):
            if isinstance(group := schema.get(key), dict | list):
                children += group.values() if isinstance(group, dict) else group
        self.spend(len(children) + len(_find_id(schema) or "") // 16)
        # With `$schema`, the library would change to that draft's dialect.
        return ({k: c[k] for k in c if k != "$schema"} for c in children if isinstance(c, dict))

    def _merge(self, inner: Spec, outer: Spec) -> Spec:
        self._spend_on(merged := inner | outer)
        for key in inner.keys() & outer.keys() - _OVERRIDDEN:
            first, second = inner[key], outer[key]
            spellings = repr(first), repr(second)  # unlike the values, these tell 1 from true
            self.spend(sum(map(len, spellings)) // 256)
            if spellings[0] == spellings[1]:
                continue
            if key == "type" and (kinds := _intersect_types(inner, outer)):
                merged[key] = kinds
            elif key == "properties" and type(first) is type(second) is dict:
                both = {n: {"allOf": [first[n], second[n]]} for n in first if n in second}
                merged[key] = first | second | both
            elif key in ("required", "propertyOrdering") and type(first) is type(second) is list:
                merged[key] = first + second
            else:
                raise ValueError(f"{quote(key)} is given twice; give it once")
        return merged


def is_null(spec: Spec) -> bool:
    return list_types(spec) == ["null"]


def _intersect_types(inner: Spec, outer: Spec) -> list[str]:
    """Null stays if either has it, as writers add it beside a reference to allow it."""
    first, second = list_types(inner), list_types(outer)
    shared = [kind for kind in first if kind in second and kind != "null"]
    return [*shared, "null"] if shared and "null" in first + second else shared


def _list_names(schema: Mapping[str, Any]) -> list[str]:
    return [name for key in ("$id", "id") if isinstance(name := schema.get(key), str)]


def _find_id(schema: Mapping[str, Any]) -> str | None:
    return next((name for name in _list_names(schema) if not name.startswith("#")), None)


def _list_anchors(dialect: Specification[Any], schema: Mapping[str, Any]) -> list[Anchor[Any]]:
    """Before draft 2019, an anchor was an id that began with #."""
    names = [schema.get("$anchor"), *(n[1:] for n in _list_names(schema) if n.startswith("#"))]
    resource = dialect.create_resource(schema)
    return [Anchor(n, resource) for n in names if isinstance(n, str)]  # type: ignore[call-arg]
