"""From a caller's data to generation and verify requests, or to an error that names the cause."""

from typing import Any, TypeAlias

from pydantic import TypeAdapter, ValidationError

from decision.errors import InvalidRequestError, NotFoundError, explain, quote
from speculative.generation import Generation
from speculative.request import MAX_BATCH, VerifyRequest

VerifyInput: TypeAlias = VerifyRequest | dict[str, Any]
_VERIFY_BATCH = TypeAdapter(list[VerifyRequest])


def read_generation(data: object, model: str, is_chat: bool, stream: bool) -> Generation:
    if not isinstance(data, dict):
        raise InvalidRequestError("the request must be a JSON object")
    try:
        generation = Generation.from_data(data, is_chat)
    except ValidationError as error:
        raise InvalidRequestError(explain(error)) from None
    if (wanted := data.get("model")) and wanted != model:
        raise NotFoundError(f"the model {quote(wanted)} does not exist; this server has {model!r}")
    generation.body["stream"] = stream
    return generation


def read_verify_batch(data: object) -> list[VerifyRequest]:
    try:
        if not isinstance(data, list):
            return [VerifyRequest.model_validate(data)]
        if not 1 <= len(data) <= MAX_BATCH:
            raise InvalidRequestError(f"a batch holds 1 to {MAX_BATCH} requests, not {len(data):,}")
        return _VERIFY_BATCH.validate_python(data)
    except ValidationError as error:
        raise InvalidRequestError(explain(error)) from None
