from dataclasses import dataclass

from decision.calibration.profile import Weights
from decision.scoring.compiler import Compiler


@dataclass(frozen=True)
class Model:
    """All that a job needs of a model, but for its scores."""

    name: str
    weights: Weights
    compiler: Compiler
