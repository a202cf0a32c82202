"""Where a model's scores come from: an engine in this process, or a cluster's replicas."""

from dataclasses import dataclass
from typing import Protocol

from decision.scoring.model import Model
from tokentree import Reasoner, Scorer, Scores, Shard


class QueueSlot(Protocol):
    """A request's place in a server's queue."""

    def resize(self, num_tokens: int) -> None:
        """To the work that is left. Raises `DecisionError` if the queue cannot hold that much."""


@dataclass
class JobProgress:
    """What an executor needs to know of a job to schedule its shards."""

    model: Model
    num_tokens: int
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
    """Both methods may raise `DecisionError`."""

    async def get_model(self) -> Model: ...

    async def score(self, shard: Shard, number: int, job: JobProgress) -> list[Scores]:
        """`number` counts the shards of one job."""


@dataclass(frozen=True)
class LocalExecutor:
    """Scores with an engine in this process."""

    model: Model
    scorer: Scorer
    reasoner: Reasoner | None = None

    async def get_model(self) -> Model:
        return self.model

    async def score(self, shard: Shard, number: int, job: JobProgress) -> list[Scores]:
        indices = range(len(shard.contexts))
        return [await shard.score_context(i, self.scorer, self.reasoner) for i in indices]
