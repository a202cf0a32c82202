"""The ways in which people and their tools write labels in one cell."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress

UNKNOWN = "?"
"""Written for no label."""
# Python's and NumPy's own spellings, Postgres's {a,b} and R's c("a", "b").
_BRACKETED = re.compile(r"(?:array|c|set)?[\[({]+(.*?)[\])}]*(?:,\s*dtype=.*)?[\])}]", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_BETWEEN_QUOTED = re.compile(r"([\s,;()]|np\.str_)*")
# One at a time after the first, as a label such as C# or "a, b" may hold another.
_SEPARATORS = (r"[,;|\n]", ",", ";", r"\|", r"\n", "#", "/", r"\+", r"[,;|\n#/+]", r"[,\s]")


def propose_splits(text: str) -> Iterator[list[str]]:
    """The likeliest first."""
    if (items := read_items(text)) is not None:
        yield items
        return
    bracketed = _BRACKETED.fullmatch(text.strip())
    for inner in [bracketed[1], text] if bracketed else [text]:
        if items := _read_quoted(inner):
            yield items
        for separator in _SEPARATORS:
            parts = [part for part in re.split(separator, inner) if part.strip()]
            yield parts
            yield [part.strip().strip("\"'") for part in parts]
    yield [text]


def read_items(text: str) -> list[str] | None:
    """Of a JSON list, or of what Label Studio exports. None if the text is neither."""
    match _parse(text):
        case {"choices": [*items]}:
            return list(map(as_text, items))
        case [{"rating": item} | {"number": item}]:
            return [as_text(item)]
        case list(items):
            return list(map(as_text, items))
    return None


def as_text(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell)


def _parse(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # pandas writes an object into a CSV file as Python prints it.
    if text.startswith(("{'", "[{'")):
        failures = SyntaxError, ValueError, TypeError, RecursionError, MemoryError
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    return None


def _read_quoted(text: str) -> list[str]:
    """Empty unless every item is quoted. NumPy puts no comma between them."""
    if _BETWEEN_QUOTED.fullmatch(_QUOTED.sub("", text)):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return list(map(ast.literal_eval, _QUOTED.findall(text)))
    return []
