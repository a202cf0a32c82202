from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

SHOULD_RETRY_HEADER = "X-Should-Retry"
"""OpenAI's SDKs obey it, and so does our client."""
# Pydantic lists all of its errors or none, at a kilobyte each.
_MAX_LISTED_ERRORS = 10_000


class ErrorDetail(BaseModel):
    code: int
    type: str
    message: str


class ErrorResponse(BaseModel):
    error: ErrorDetail


class DecisionError(Exception):
    """A failure whose message is meant for the caller."""

    code: ClassVar[int] = 500
    type: ClassVar[str] = "server_error"
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, message: str) -> None:
        # It may quote half an emoji, which could be neither sent nor printed.
        message = message.encode(errors="backslashreplace").decode()
        super().__init__(message)
        self.message = message
        """Unlike `str(error)`, free of the traceback that Ray adds on the way through a handle."""

    @staticmethod
    def of(code: int, message: str) -> "DecisionError":
        return _BY_CODE.get(code, DecisionError)(message)

    def to_response(self) -> ErrorResponse:
        detail = ErrorDetail(code=self.code, type=self.type, message=self.message)
        return ErrorResponse(error=detail)


class InvalidRequestError(DecisionError):
    code = 400
    type = "invalid_request_error"


class BodyTooLargeError(InvalidRequestError):
    code = 413


class NotFoundError(InvalidRequestError):
    code = 404


class UnknownModelError(NotFoundError):
    @classmethod
    def among(cls, models: Sequence[str], name: str) -> Self:
        served = ", ".join(map(repr, models))
        return cls(f"the model {quote(name)} does not exist; this server has {served}")


class NoEmbedderError(InvalidRequestError):
    def __init__(self, message: str = "this server's config has no embedder") -> None:
        super().__init__(message)


class BodyTimeoutError(InvalidRequestError):
    code = 408
    headers: ClassVar = {"Connection": "close"}


class UnauthorizedError(DecisionError):
    code = 401
    type = "authentication_error"
    headers: ClassVar = {"WWW-Authenticate": "Bearer"}


class OverloadedError(DecisionError):
    code = 429
    type = "rate_limit_error"
    headers: ClassVar = {"Retry-After": "1"}


class UnavailableError(DecisionError):
    code = 503
    type = "unavailable_error"


class FatalInputError(UnavailableError):
    """The input kills engines, so sending it again would only kill more."""

    type = "fatal_input_error"
    headers: ClassVar = {SHOULD_RETRY_HEADER: "false"}


class DeadlineError(DecisionError):
    code = 504
    type = "timeout_error"


_BY_CODE = {
    kind.code: kind
    for kind in InvalidRequestError.__subclasses__() + DecisionError.__subclasses__()
}


def quote(value: object, max_len: int = 60) -> str:
    """Users' text, fit to stand in a message: short, on one line, and valid Unicode."""
    text = repr(value)
    return text if len(text) <= max_len else text[: max_len - 3] + "..."


def quote_first(values: Sequence[object]) -> str:
    """The first few of a list that may be long, for a message."""
    return ", ".join(quote(value, 30) for value in values[:8]) + (", ..." if values[8:] else "")


def explain(error: ValidationError, max_problems: int = 5, data: object = None) -> str:
    """Pydantic's complaints on one line, each after its key's path, without the input.

    Given the `data` that failed, paths lose the names that pydantic gives to a union's members.
    """
    if error.error_count() > _MAX_LISTED_ERRORS:
        return f"{error.error_count():,} keys or values are wrong"
    problems = []
    for problem in error.errors(include_url=False, include_input=False):
        keys = problem["loc"] if data is None else _find_path(data, problem)
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in keys)
        is_unknown = problem["type"] == "extra_forbidden"
        message = "unknown key" if is_unknown else problem["msg"].removeprefix("Value error, ")
        if (line := f"{path.removeprefix('.')}: {message}" if path else message) not in problems:
            problems.append(line)
        if len(problems) == max_problems:
            break
    return "; ".join(problems)


def _find_path(node: Any, problem: ErrorDetails) -> list[str | int]:
    path: list[str | int] = []
    for key in problem["loc"]:
        if (isinstance(node, Mapping) and key in node) or (
            isinstance(node, list) and isinstance(key, int) and key < len(node)
        ):
            path.append(key)
            node = node[key]  # type: ignore[index]
    return [*path, problem["loc"][-1]] if problem["type"] == "missing" else path
