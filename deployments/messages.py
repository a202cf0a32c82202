"""What passes between deployments. Unpickling it imports neither PyTorch nor vLLM."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from decision.prompt.formats import FormatSpec, Questionnaire
from decision.prompt.tokenizer import TokenizerSpec
from deployments.cluster.packing import PackedShard
from speculative.generation import Generation
from speculative.request import VerifyRequest
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import StateShape

# Texts that begin alike for this long are worth one replica's cache.
_AFFINITY_LENGTH = 256


@dataclass(frozen=True)
class ModelInfo:
    id: str
    """Equal for replicas that give the same scores for the same tokens."""
    name: str
    weights: Weights
    tokenizer_spec: TokenizerSpec
    budget_tokens: int
    adapters: Mapping[str, str]
    state_shape: StateShape | None = None
    format: FormatSpec | None = None


@dataclass(frozen=True, kw_only=True)
class Work:
    """What it takes to place a call on a replica."""

    number: int = 0
    """Among the calls of one request."""
    weight: int = 1
    """How many ordinary calls it is worth. Above 1 for a context that is larger than a shard."""
    model_id: str | None = None
    failed_replicas: frozenset[str] = frozenset()
    wanted_replica: str | None = None
    num_deaths: int = 0
    """Of replicas that were running it."""

    @property
    def prefix(self) -> bytes:
        """Calls with the same one prefer the same replica."""
        raise NotImplementedError

    @property
    def digest(self) -> bytes:
        """Equal for calls that give an engine the same input."""
        return hashlib.sha256(repr(self._input).encode()).digest()

    @property
    def _input(self) -> object:
        raise NotImplementedError


@dataclass(frozen=True)
class ShardWork(Work):
    """A shard, and what it takes to give it its turn."""

    shard: PackedShard
    job_tokens: int
    """Those of all its contexts and their trees."""
    backlog_tokens: int
    """Its share of the job's unfinished work, so that replicas can report what routers hold."""

    @property
    def prefix(self) -> bytes:
        return self.shard.prefix + (self.shard.rest.adapter or "").encode()

    @property
    def _input(self) -> object:
        rest = self.shard.rest
        return self.prefix, rest.contexts, rest.images, self.shard.queries, rest.reasoning


@dataclass(frozen=True)
class RenderWork(Work):
    questionnaire: Questionnaire

    @property
    def prefix(self) -> bytes:
        return b""

    @property
    def _input(self) -> object:
        return self.questionnaire


@dataclass(frozen=True)
class GenerationWork(Work):
    generation: Generation
    adapter: str | None = None

    @property
    def prefix(self) -> bytes:
        body = self.generation.body
        start = ascii(body.get("messages") or body.get("prompt"))[:_AFFINITY_LENGTH]
        return (start + (self.adapter or "")).encode()

    @property
    def _input(self) -> object:
        return sorted(self.generation.body.items()), self.generation.prediction


@dataclass(frozen=True)
class VerifyWork(Work):
    request: VerifyRequest

    @property
    def prefix(self) -> bytes:
        return ascii(self.request.prompt_token_ids[: _AFFINITY_LENGTH // 16]).encode()

    @property
    def _input(self) -> object:
        return self.request


@dataclass(frozen=True)
class EmbeddingWork(Work):
    texts: Sequence[str]
    backlog_tokens: int
    """Its share of the request's work, so that replicas can report what routers hold."""
    prompt: str | None = None

    @property
    def _input(self) -> object:
        return self.texts, self.prompt


@dataclass(frozen=True)
class Refusal:
    """Returned, not raised: vLLM's exceptions must not reach a router."""

    reason: Literal["engine_died", "engine_was_dead", "other_model", "missing_parts", "failed"]
    replica_id: str
