from typing import Any

import ray

from deployments.cluster.autoscaling import Peak
from deployments.cluster.turns import taking_turns
from deployments.config import DraftConfig
from deployments.messages import DraftCall, DraftReply
from deployments.replicas.draft_line import listen
from deployments.replicas.model import ModelReplica
from speculative import Draft, DraftRequest


class DraftReplica(ModelReplica):
    """One replica of the draft model. Its engine batches the calls of every target."""

    async def __init__(  # type: ignore[misc]
        self, config: DraftConfig, engine_args: dict[str, Any], shares_card: bool
    ) -> None:
        super().__init__()
        from treepass.config import EngineFeatures
        from treepass.frontend.drafter import Drafter
        from treepass.frontend.engine import Engine

        with taking_turns(shares_card):
            features = EngineFeatures(is_drafter=True)
            engine = await Engine.start(config.model, engine_args, features=features)
        self._take_engine(engine, engine_args, config.model)
        self._drafter = await Drafter.start(engine)
        self._sequences = Peak()
        self._server, self._address = await listen(ray.util.get_node_ip_address(), self._draft_all)

    async def draft(self, call: DraftCall) -> DraftReply:
        await self.check_health()
        return DraftReply(await self._draft_all(call.requests), self._replica_id, self._address)

    async def _draft_all(self, requests: list[DraftRequest]) -> dict[str, Draft]:
        with self._sequences.add(len(requests)):
            try:
                return await self._drafter.draft_all(requests)
            except Exception as error:
                # vLLM's exceptions do not all survive pickling.
                raise RuntimeError(f"drafting failed with {type(error).__name__}") from None

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {
            "queued_tokens": self._queued_tokens.take(),
            "running_sequences": self._sequences.take(),
        }
