"""The ways in which people and their tools write several labels in one cell."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress

# Python's and NumPy's own spellings, Postgres's {a,b} and R's c("a", "b").
_BRACKETED = re.compile(r"(?:array|c|set)?[\[({]+(.*?)[\])}]*(?:,\s*dtype=.*)?[\])}]", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_BETWEEN_QUOTED = re.compile(r"([\s,;()]|np\.str_)*")
# One at a time after the first, as a label such as C# or "a, b" may hold another.
_SEPARATORS = (r"[,;|\n]", ",", ";", r"\|", r"\n", "#", "/", r"\+", r"[,;|\n#/+]", r"[,\s]")


def propose_splits(text: str) -> Iterator[list[str]]:
    """The likeliest first."""
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list):
            yield list(map(as_text, items))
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


def as_text(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell)


def _read_quoted(text: str) -> list[str]:
    """Empty unless every item is quoted. NumPy puts no comma between them."""
    if _BETWEEN_QUOTED.fullmatch(_QUOTED.sub("", text)):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return list(map(ast.literal_eval, _QUOTED.findall(text)))
    return []
