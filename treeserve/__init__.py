"""What users import: the models and errors of a call, the same by handle as over HTTP."""

from decision.errors import (
    DeadlineError,
    DecisionError,
    ErrorResponse,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from decision.request import DecisionRequest
from decision.response import DecisionResponse, FieldAnswer, Result
from speculative.request import VerifyRequest, VerifyResponse

__all__ = [
    "DeadlineError",
    "DecisionError",
    "DecisionRequest",
    "DecisionResponse",
    "ErrorResponse",
    "FieldAnswer",
    "InvalidRequestError",
    "OverloadedError",
    "Result",
    "UnavailableError",
    "VerifyRequest",
    "VerifyResponse",
]
