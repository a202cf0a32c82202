"""The client of a treeserve server, and the models and errors of a call."""

from treeserve_client.answer import Answer
from treeserve_client.client import AsyncClient, Client
from treeserve_client.images import image
from treewire.errors import (
    DeadlineError,
    DecisionError,
    ErrorResponse,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    UnauthorizedError,
    UnavailableError,
)
from treewire.profile import Profile
from treewire.request import DecisionRequest, Example
from treewire.response import DecisionResponse, FieldAnswer, Result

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
    "NotFoundError",
    "OverloadedError",
    "Profile",
    "Result",
    "UnauthorizedError",
    "UnavailableError",
    "image",
]
