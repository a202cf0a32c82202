"""What users import: the clients, calibration, and the models and errors of a call."""

from importlib import import_module
from types import ModuleType

from _treeserve_shadowing import check_not_shadowed

check_not_shadowed("treepass", "decision", "speculative", "tokentree")

from speculative.request import VerifyRequest, VerifyResponse
from treeserve.calibration.api import calibrate, evaluate, suggest
from treeserve.calibration.report.report import Report
from treeserve.local.client import LocalClient
from treeserve_client.answer import Answer
from treeserve_client.client import AsyncClient, Client
from treeserve_client.images import image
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
    "Client",
    "DeadlineError",
    "DecisionError",
    "DecisionRequest",
    "DecisionResponse",
    "ErrorResponse",
    "Example",
    "FieldAnswer",
    "InvalidRequestError",
    "LocalClient",
    "NotFoundError",
    "OverloadedError",
    "Profile",
    "Report",
    "Result",
    "UnauthorizedError",
    "UnavailableError",
    "VerifyRequest",
    "VerifyResponse",
    "calibrate",
    "evaluate",
    "image",
    "suggest",
]


def __getattr__(name: str) -> ModuleType:
    """scikit-learn is slow to import, so `treeserve.sklearn` loads when it is first used."""
    if name != "sklearn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
