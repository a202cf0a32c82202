"""What users import: the clients, calibration, and the models and errors of a call."""

from importlib import import_module
from types import ModuleType

from _treeserve_shadowing import check_not_shadowed

check_not_shadowed("treepass", "decision", "speculative", "tokentree")

import treeserve_client
from speculative.request import VerifyRequest, VerifyResponse
from treeserve.calibration.api import calibrate, evaluate, suggest
from treeserve.calibration.report.report import Report
from treeserve.local.client import LocalClient
from treeserve_client import *  # noqa: F403

__all__ = ["LocalClient", "Report", "calibrate", "evaluate", "suggest"]
__all__ += ["VerifyRequest", "VerifyResponse"]
__all__ += treeserve_client.__all__


def __getattr__(name: str) -> ModuleType:
    """scikit-learn is slow to import, so `treeserve.sklearn` loads when it is first used."""
    if name != "sklearn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
