from pathlib import PurePath
from typing import NamedTuple, Self

TEXT_KINDS = ("csv", "tsv", "jsonl", "json", "txt")
KINDS = (*TEXT_KINDS, "parquet", "xlsx")
_ALIASES = {"ndjson": "jsonl", "pq": "parquet", "xlsm": "xlsx"}


class FileFormat(NamedTuple):
    kind: str
    """A suffix without its dot, which may be empty or unknown."""
    is_gzip: bool = False

    @classmethod
    def of(cls, name: str) -> Self:
        """Of a file's name."""
        stem = name.lower().removesuffix(".gz")
        kind = PurePath(stem).suffix.removeprefix(".")
        return cls(_ALIASES.get(kind, kind), stem != name.lower())

    @property
    def is_readable(self) -> bool:
        return self.kind in (TEXT_KINDS if self.is_gzip else KINDS)
