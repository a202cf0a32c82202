"""From a caller's data to generation and verify requests, or to an error that names the cause."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from pydantic import TypeAdapter, ValidationError

from speculative.generation import Generation
from speculative.request import MAX_BATCH, VerifyRequest
from treeserve_client.wire.errors import InvalidRequestError, UnknownModelError, explain
from treeserve_client.wire.input_model import InputModel
from treeserve_client.wire.json_input import as_integer, count_values, is_deeper

VerifyInput: TypeAlias = VerifyRequest | dict[str, Any]
_VERIFY_BATCH = TypeAdapter(list[VerifyRequest])
# Room for any tool's schema, and well within what Python can pickle.
_MAX_NESTING = 100
# vLLM lists every mistake, in the target's event loop. This leaves room for a bias on each token.
_MAX_VALUES = 300_000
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
        _check_num_values(data)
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


def _check_num_values(data: dict[str, Any]) -> None:
    counted = data | {"prompt": None} if _is_token_ids(data.get("prompt")) else data
    if (num_values := count_values(counted)) > _MAX_VALUES:
        raise InvalidRequestError(
            f"the request has {num_values:,} values, apart from a prompt's valid token ids;"
            f" the limit is {_MAX_VALUES:,}"
        )


def _is_token_ids(prompt: object) -> bool:
    """Of one prompt, or of several."""
    is_batch = isinstance(prompt, list) and set(map(type, prompt)) == {list}
    rows: Any = prompt if is_batch else [prompt]
    return all(
        isinstance(row, list) and set(map(type, row)) == {int} and min(row) >= 0 for row in rows
    )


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
