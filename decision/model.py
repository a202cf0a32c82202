from dataclasses import dataclass

from decision.compiler import Compiler
from decision.profile import Weights


@dataclass(frozen=True)
class Model:
    """All that a job needs of a model, but for its scores."""

    name: str
    weights: Weights
    compiler: Compiler
