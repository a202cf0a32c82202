from typing import Any

import ray

from deployments.cluster.autoscaling import Peak
from deployments.cluster.turns import taking_turns
from deployments.config import DraftConfig
from deployments.replicas.model import ModelReplica
from speculative.protocol import DrafterAddress


class DraftReplica(ModelReplica):
    """One replica of the draft model. Its engine drafts for every target in one batch."""

    async def __init__(  # type: ignore[misc]
        self, config: DraftConfig, engine_args: dict[str, Any], shares_card: bool, runs_ahead: bool
    ) -> None:
        super().__init__()
        from treepass.config.build import EngineFeatures
        from treepass.frontend.drafter import Drafter
        from treepass.frontend.engine import Engine

        with taking_turns(shares_card):
            features = EngineFeatures(is_drafter=True)
            engine = await Engine.start(config.model, engine_args, features=features)
        self._take_engine(engine, engine_args, config.model)
        self._drafter = await Drafter.start(engine, ray.util.get_node_ip_address(), runs_ahead)
        self._callers = Peak()

    async def locate(self) -> DrafterAddress | None:
        # A target that is generating keeps a drafter awake, even while it takes no drafts.
        with self._callers.add(1):
            await self.check_health()
            return self._drafter.address

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {
            "queued_tokens": self._queued_tokens.take(),
            "running_sequences": max(self._callers.take(), await self._drafter.count_sequences()),
        }
