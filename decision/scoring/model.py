from dataclasses import dataclass

from decision.scoring.compiler import Compiler
from treewire.profile import Weights


@dataclass(frozen=True)
class Model:
    """All that a job needs of a model, except its scores."""

    name: str
    weights: Weights
    compiler: Compiler
    id: str = ""
    """Equal for replicas that give the same scores for the same tokens."""
    shard_tokens: int = 1
    """The size of a shard. A larger context has a shard to itself."""
    max_shards_in_flight: int = 256
    """For one job. The default keeps one engine's queue full of single contexts."""
