"""From a caller's data to generation and verify requests, or to an error that names the cause."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from pydantic import TypeAdapter, ValidationError

from speculative.generation import Generation
from speculative.request import MAX_BATCH, VerifyRequest
from treewire.errors import InvalidRequestError, UnknownModelError, explain
from treewire.input_model import InputModel
from treewire.json_input import as_integer, is_deeper

VerifyInput: TypeAlias = VerifyRequest | dict[str, Any]
_VERIFY_BATCH = TypeAdapter(list[VerifyRequest])
# Room for any tool's schema, and well within what Python can pickle.
_MAX_NESTING = 100
# What the engine's messages can carry.
_INT64 = range(-(2**63), 2**63)


def check_nesting(data: object) -> None:
    if is_deeper(data, _MAX_NESTING):
        raise InvalidRequestError(f"nested more than {_MAX_NESTING} levels deep")


def read_generation(data: object, models: Sequence[str], is_chat: bool, stream: bool) -> Generation:
    if not isinstance(data, dict):
        raise InvalidRequestError("the request must be a JSON object")
    check_nesting(data)
    try:
        InputModel.model_validate(data)  # counts the keys, before each is read
        data = {key: _read_value(key, value) for key, value in data.items()}
        generation = Generation.from_data(data, is_chat)
    except ValidationError as error:
        raise InvalidRequestError(explain(error)) from None
    if (wanted := data.get("model")) and wanted not in models:
        raise UnknownModelError.among(models, str(wanted))
    generation.body["stream"] = stream
    return generation


def read_verify_batch(data: object) -> list[VerifyRequest]:
    check_nesting(data)
    try:
        if not isinstance(data, list):
            return [VerifyRequest.model_validate(_with_integers(data))]
        if not 1 <= len(data) <= MAX_BATCH:
            raise InvalidRequestError(f"a batch holds 1 to {MAX_BATCH} requests, not {len(data):,}")
        return _VERIFY_BATCH.validate_python([*map(_with_integers, data)])
    except ValidationError as error:
        raise InvalidRequestError(explain(error)) from None


def _read_value(key: str, value: object) -> object:
    """Refuses what JSON can spell and an engine cannot take."""
    try:
        json.dumps([key, value], ensure_ascii=False, default=repr).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(
            f"{key:.60}: holds half of a surrogate pair, which is not text"
        ) from None
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequestError(f"{key:.60}: the number is not finite")
    value = as_integer(value)
    if isinstance(value, int) and value not in _INT64:
        raise InvalidRequestError(f"{key:.60}: the number does not fit 64 bits")
    return value


def _with_integers(data: Any) -> Any:
    """Of a verify request. Its logits are floats anyway, and too many to walk."""
    if isinstance(data, dict):
        return {k: v if k == "draft_logits" else _with_integers(v) for k, v in data.items()}
    if isinstance(data, list) and set(map(type, data)) != {int}:
        return [*map(_with_integers, data)]
    return as_integer(data)
