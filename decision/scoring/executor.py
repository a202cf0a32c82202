"""Where a model's scores come from: an engine in this process, or a cluster's replicas."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from decision.prompt.formats import FormatSpec, FormatWriter, Questionnaire, Renderings
from decision.scoring.compiler import Compiler
from tokentree.scorer import Reasoner, Scorer, Scores
from tokentree.shard import Shard
from treeserve_client.wire.errors import UnknownModelError
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import StateShape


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
    state_shape: StateShape | None = None
    """None if its hidden states cannot be read."""
    format: FormatSpec | None = None
    """The one of vLLM's in which it can be asked."""

    def select(self, name: str | None) -> Self:
        """With the adapter of this name. Where there are none, any name can only mean the model."""
        if not (name and self.adapters) or name == self.name:
            return self
        if name not in self.adapters:
            raise UnknownModelError.among([self.name, *self.adapters], name)
        weights = self.weights.model_copy(update={"adapter": self.adapters[name]})
        return replace(self, name=name, weights=weights, adapter=name)


class QueueSlot(Protocol):
    """A request's place in a server's queue."""

    def resize(self, num_tokens: int) -> None:
        """To the work that is left. Raises `DecisionError` if the queue cannot hold that much."""


@dataclass
class JobProgress:
    """What an executor needs to know of a job to schedule its shards."""

    model: Model
    num_tokens: int
    num_context_tokens: int
    """Without the prefix and its probes, which are usually cached. Small jobs go first by it."""
    slot: QueueSlot | None = None
    num_scored: int = 0

    @property
    def num_left(self) -> int:
        return max(0, self.num_tokens - self.num_scored)

    def advance(self, num_tokens: int) -> None:
        self.num_scored += num_tokens
        if self.slot:
            self.slot.resize(self.num_left)


class Executor(Protocol):
    """Its methods may raise `DecisionError`."""

    async def get_model(self) -> Model: ...

    async def score(self, shard: Shard, number: int, job: JobProgress) -> list[Scores]:
        """`number` counts the shards of one job."""

    async def render(
        self, questionnaire: Questionnaire, number: int, job: JobProgress
    ) -> Renderings:
        """In the model's `format`."""


@dataclass(frozen=True)
class LocalExecutor:
    """Scores with an engine in this process."""

    model: Model
    scorer: Scorer
    reasoner: Reasoner | None = None
    writer: FormatWriter | None = None

    async def get_model(self) -> Model:
        return self.model

    async def score(self, shard: Shard, number: int, job: JobProgress) -> list[Scores]:
        indices = range(len(shard.contexts))
        return [await shard.score_context(i, self.scorer, self.reasoner) for i in indices]

    async def render(
        self, questionnaire: Questionnaire, number: int, job: JobProgress
    ) -> Renderings:
        assert self.writer
        return await self.writer.render(questionnaire)
