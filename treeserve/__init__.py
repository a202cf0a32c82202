"""What users import: the models and errors of a decision, the same by handle as over HTTP."""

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
]
