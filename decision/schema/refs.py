"""JSON Schema's ways of composing: references, `allOf` and unions. Failures are `ValueError`."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from treewire.errors import quote
from treewire.limits import MAX_NESTING

Spec: TypeAlias = dict[str, Any]

# These constrain nothing. Any other keyword that is not understood is refused, never ignored.
_ANNOTATIONS = {"title", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_ANNOTATIONS |= {"$schema", "$id", "$defs", "definitions"}
# References multiply a small body's work. A step is one schema, or as much other work.
_MAX_STEPS = 2**16


class Resolver:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._num_steps = 0

    def alternatives(self, raw: object, depth: int = 0) -> Iterator[Spec]:
        """Each spec that `raw` is a union of, with its references followed."""
        spec = self.resolve(raw, depth)
        keyword = next((key for key in ("anyOf", "oneOf") if key in spec), None)
        if keyword is None:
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
                yield alternative if is_null(alternative) else _merge(alternative, spec)

    def resolve(self, raw: object, depth: int = 0) -> Spec:
        """`raw` without annotations, and with what it refers to merged in."""
        if not isinstance(raw, Mapping):
            raise ValueError('must be an object, such as {"type": "boolean"}')
        self.spend(1 + len(raw) // 16)
        if depth > MAX_NESTING:
            raise ValueError("refers to itself, or is nested too deeply, so it is not finite")
        spec = {key: value for key, value in raw.items() if not _is_annotation(key)}
        parts = spec.pop("allOf", [])
        if not isinstance(parts, list):
            raise ValueError("allOf must be a list of schemas")
        if "$ref" in spec:
            parts = [*parts, self._follow(spec.pop("$ref"))]
        for part in parts:
            spec = _merge(self.resolve(part, depth + 1), spec)
        return spec

    def spend(self, num_steps: int) -> None:
        self._num_steps += num_steps
        if self._num_steps > _MAX_STEPS:
            raise ValueError(f"the schema's references expand to over {_MAX_STEPS:,} parts")

    def _follow(self, reference: object) -> object:
        if not isinstance(reference, str) or reference.split("/", 1)[0] != "#":
            raise ValueError(f"$ref {quote(reference)} must point into this schema, from #")
        self.spend(len(reference) // 256)
        node: Any = self._root
        for part in reference.split("/")[1:]:
            key = unquote(part).replace("~1", "/").replace("~0", "~")
            if not isinstance(node, Mapping) or key not in node:
                raise ValueError(f"$ref {quote(reference)} points to nothing")
            node = node[key]
        return node


def is_null(spec: Spec) -> bool:
    return spec.get("type") == "null"


def _is_annotation(key: str) -> bool:
    return key in _ANNOTATIONS or (str(key).startswith("x-") and key != "x-aggregate")


def _merge(inner: Spec, outer: Spec) -> Spec:
    for key in inner.keys() & outer.keys() - {"description"}:
        if key != "type" or inner[key] != outer[key]:
            raise ValueError(f"{quote(key)} is given twice; give it once")
    return inner | outer
