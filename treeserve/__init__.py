"""What users import: the client, and the models and errors of a call."""

from _treeserve_shadowing import check_not_shadowed

check_not_shadowed("decision", "speculative", "tokentree")

from decision.calibration.profile import Profile
from decision.errors import (
    DeadlineError,
    DecisionError,
    ErrorResponse,
    InvalidRequestError,
    OverloadedError,
    UnauthorizedError,
    UnavailableError,
)
from decision.request import DecisionRequest, Example
from decision.response import DecisionResponse, FieldAnswer, Result
from speculative.request import VerifyRequest, VerifyResponse
from treeserve.answer import Answer
from treeserve.client import AsyncClient, Client

__all__ = [
    "Answer",
    "AsyncClient",
    "Client",
    "DeadlineError",
    "DecisionError",
    "DecisionRequest",
    "DecisionResponse",
    "ErrorResponse",
    "Example",
    "FieldAnswer",
    "InvalidRequestError",
    "OverloadedError",
    "Profile",
    "Result",
    "UnauthorizedError",
    "UnavailableError",
    "VerifyRequest",
    "VerifyResponse",
]
