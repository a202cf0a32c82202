import asyncio

from ray import serve

from decision.embedding import Embeddings
from deployments.cluster.autoscaling import Peak
from deployments.cluster.process import prepare_process
from deployments.cluster.turns import taking_turns
from deployments.config import EmbedderConfig
from deployments.messages import EmbeddingWork, Refusal
from tokentree.log import logger
from treeserve_client.wire.errors import DecisionError


class EmbedderReplica:
    """It imports PyTorch in its constructor, as routers and the app builder import this file."""

    async def __init__(self, config: EmbedderConfig) -> None:  # type: ignore[misc]
        prepare_process()
        from treepass.models.embedder import SentenceEmbedder

        device = "cuda" if config.num_gpus else "cpu"
        with taking_turns(0 < config.num_gpus < 1):
            self._embedder = await asyncio.to_thread(
                SentenceEmbedder, config.model, config.revision, device
            )
        self._replica_id = serve.get_replica_context().replica_id.unique_id
        self._queued_tokens = Peak()

    async def is_up(self) -> bool:
        return True

    async def embed(self, work: EmbeddingWork) -> Embeddings | Refusal | DecisionError:
        with self._queued_tokens.add(work.backlog_tokens):
            try:
                return await self._embedder.embed(work.texts, work.prompt)
            except DecisionError as error:
                return error
            except Exception:
                logger.exception("A call failed.")
                return Refusal("failed", self._replica_id)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"queued_tokens": self._queued_tokens.take()}
