import ray

from deployments.cluster.autoscaling import Peak
from deployments.cluster.resources import Reservation
from deployments.cluster.turns import taking_turns
from deployments.replicas.model import ModelReplica
from speculative.protocol import DrafterAddress


class DraftReplica(ModelReplica):
    """One replica of the draft model. Its engine drafts for every target in one batch."""

    async def __init__(self, own: Reservation) -> None:  # type: ignore[misc]
        super().__init__()
        from treepass.config.build import EngineFeatures
        from treepass.frontend.drafter import Drafter
        from treepass.frontend.engine import Engine

        with taking_turns(own.shares_card):
            features = EngineFeatures(is_drafter=True)
            engine = await Engine.start(own.config.model, own.engine_args, features=features)
        self._take_engine(engine, own.engine_args, own.config.model)
        host = ray.util.get_node_ip_address()
        self._drafter = await Drafter.start(engine, host, runs_ahead=own.has_own_device)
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
