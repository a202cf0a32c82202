"""Python's and data libraries' values as JSON. Those libraries are known only by their methods."""

import dataclasses
import math
from collections.abc import Mapping, Set
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from treeserve_client.images import ImageSource
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.limits import MAX_NESTING

_MAX_LEVELS = MAX_NESTING - 2  # the body and its list of contexts are two
_MAX_EXACT_INTEGER = 2**53  # in a double


def to_plain(value: Any, levels_left: int = _MAX_LEVELS) -> Any:
    """Images stay as they are. Raises `ContextError`."""
    if isinstance(value := unwrap(value), Mapping | list | tuple | Set) and not levels_left:
        raise ContextError(f"is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, Mapping):
        return {str(key): to_plain(own, levels_left - 1) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, levels_left - 1) for item in value]
    if isinstance(value, Set):
        return sorted((to_plain(item, levels_left - 1) for item in value), key=str)
    return _write_scalar(value)


def unwrap(value: Any) -> Any:
    """Any kind of record as a mapping, and a library's array or scalar as Python's own."""
    if type(value) is str or isinstance(value, Mapping):
        return value
    if isinstance(value, Enum):
        return unwrap(value.value)
    if isinstance(value, BaseModel):
        return value.model_dump()
    kind: Any = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if hasattr(kind, "_asdict"):  # a named tuple, or a row of SQLAlchemy
        return value._asdict()
    if hasattr(kind, "keys"):  # a row of sqlite3 or of pandas
        return dict(value)
    if hasattr(kind, "as_py"):  # pyarrow
        return value.as_py()
    if hasattr(kind, "to_list"):  # polars
        return value.to_list()
    if hasattr(kind, "tolist"):
        return _unwrap_numpy(value)
    return value


def _unwrap_numpy(value: Any) -> Any:
    dtype = str(getattr(value, "dtype", ""))
    if "[ns]" in dtype:  # which would become an integer
        value = value.astype(dtype.replace("[ns]", "[us]"))
    elif dtype == "float32":  # by its digits, or 19.99 would be 19.989999771118164
        value = value.astype(str).astype(float)
    return value.tolist()


def _write_scalar(value: Any) -> Any:
    """As the commands read a cell, so that a profile fitted on a file holds here too."""
    if value is None or isinstance(value, str | int | ImageSource):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if type(value).__name__ in ("Interval", "Period"):  # as pandas writes them to a file
        return str(value)
    if isinstance(value, Decimal):
        number = math.nan if value.is_nan() else float(value)
        # It stays text only if a double would change its digits.
        is_exact = abs(number) < _MAX_EXACT_INTEGER and Decimal(repr(number)) == value
        value = number if is_exact or not value.is_finite() else value
    if isinstance(value, float):
        if not math.isfinite(value):
            return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        # pandas turns integers into floats if one of their column is missing.
        return int(value) if value.is_integer() and abs(value) < _MAX_EXACT_INTEGER else value
    if isinstance(value, datetime) and value.timetz() == time():
        value = value.date()  # pandas keeps a date as its midnight
    if isinstance(value, date | time):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, bytes | bytearray | memoryview):
        raise ContextError("holds bytes; decode a text, and wrap an image in image()")
    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise ContextError(f"holds a value of type {type(value).__name__}, not JSON") from None
