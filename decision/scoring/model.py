from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from decision.scoring.compiler import Compiler
from treeserve_client.wire.errors import UnknownModelError
from treeserve_client.wire.profile import Weights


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
    adapters: Mapping[str, str] = field(default_factory=dict)
    """The digest of each LoRA adapter that it can take, by name."""
    adapter: str | None = None
    """The one that it has taken."""

    def select(self, name: str | None) -> Self:
        """With the adapter of this name. Where there are none, any name can only mean the model."""
        if not (name and self.adapters) or name == self.name:
            return self
        if name not in self.adapters:
            raise UnknownModelError.among([self.name, *self.adapters], name)
        weights = self.weights.model_copy(update={"adapter": self.adapters[name]})
        return replace(self, name=name, weights=weights, adapter=name)
