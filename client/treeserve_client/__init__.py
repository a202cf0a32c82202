"""The client of a treeserve server, and the models and errors of a call."""

from treeserve_client.answer import Answer
from treeserve_client.client import AsyncClient, Client
from treeserve_client.images import image
from treeserve_client.pointers import ChoicesFrom, Span
from treeserve_client.wire.errors import (
    DeadlineError,
    DecisionError,
    ErrorResponse,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    UnauthorizedError,
    UnavailableError,
)
from treeserve_client.wire.profile import Profile
from treeserve_client.wire.request import DecisionRequest, Example
from treeserve_client.wire.response import DecisionResponse, FieldAnswer, Result

__all__ = [
    "Answer",
    "AsyncClient",
    "ChoicesFrom",
    "Client",
    "DeadlineError",
    "DecisionError",
    "DecisionRequest",
    "DecisionResponse",
    "ErrorResponse",
    "Example",
    "FieldAnswer",
    "InvalidRequestError",
    "NotFoundError",
    "OverloadedError",
    "Profile",
    "Result",
    "Span",
    "UnauthorizedError",
    "UnavailableError",
    "image",
]
