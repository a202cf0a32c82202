"""The embedder's replicas, as a router sees them."""

from collections.abc import Sequence

from decision.embedding import Embeddings
from deployments.config import EmbedderConfig
from deployments.messages import EmbeddingWork
from deployments.router.admission import estimate_tokens
from deployments.router.liveness import Liveness
from deployments.router.pool import ModelChangedError, ModelPool
from tokentree.tasks import map_concurrently

_SHARD_TEXTS = 128
# One at work and one waiting. The rest stay in the router, so that small requests can pass them.
_SHARDS_PER_REPLICA = 2
# Longer than the drafter's, as these requests fail without it.
_PATIENCE_S = 10.0


class EmbedderPool:
    """Waits for an embedder that may sleep. If it should be up and is not, calls fail."""

    def __init__(self, pool: ModelPool, config: EmbedderConfig) -> None:
        self._pool, self._max_in_flight = pool, _SHARDS_PER_REPLICA * config.max_replicas
        self._liveness = Liveness(pool, _PATIENCE_S) if config.min_replicas else None

    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        """Also raises `ModelChangedError`."""
        call = self._embed(texts, prompt)
        return await (self._liveness.while_up(call) if self._liveness else call)

    async def _embed(self, texts: Sequence[str], prompt: str | None) -> Embeddings:
        shards = [texts[n : n + _SHARD_TEXTS] for n in range(0, len(texts), _SHARD_TEXTS)]
        backlog = 1 + estimate_tokens(texts) // min(len(shards), self._max_in_flight)
        works = [EmbeddingWork(shard, backlog, prompt, number=n) for n, shard in enumerate(shards)]
        parts = await map_concurrently(self._pool.embed, works, self._max_in_flight)
        if any(part.weights != parts[0].weights for part in parts):
            raise ModelChangedError
        return Embeddings.join(parts)
