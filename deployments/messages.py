"""What passes between a router and a target. Unpickling it imports neither PyTorch nor vLLM."""

from dataclasses import dataclass
from typing import Literal

from decision.dialect import Dialect
from tokentree import Shard


@dataclass(frozen=True)
class ModelInfo:
    id: str
    """Equal for replicas that give the same scores for the same tokens."""
    name: str
    dialect: Dialect
    budget_tokens: int


@dataclass(frozen=True)
class Parcel:
    """A shard, and what it takes to place it and to give it its turn."""

    shard: Shard
    number: int
    model_id: str
    job_tokens: int
    backlog_tokens: int
    """Its share of the job's unfinished work, so that replicas can report what routers hold."""
    failed_replicas: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Refusal:
    """Returned, not raised: vLLM's exceptions must not reach a router."""

    reason: Literal["engine_died", "engine_was_dead", "other_model", "failed"]
    replica_id: str
