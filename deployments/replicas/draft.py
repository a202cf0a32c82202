import ray

from deployments.cluster.autoscaling import Peak
from deployments.cluster.resources import Reservation
from deployments.cluster.turns import taking_turns
from deployments.replicas.model import ModelReplica
from speculative.protocol import DrafterAddress


class DraftReplica(ModelReplica):
    """One replica of the draft model. Its engine drafts for every target in one batch."""

    async def __init__(self, own: Reservation) -> None:  # type: ignore[misc]
        super().__init__(own)
        from treepass.config.build import EngineFeatures
        from treepass.frontend.drafter import Drafter

        features = EngineFeatures(is_drafter=True)
        with taking_turns(own.shares_card):
            await self._start_engine(own, own.config.model, features=features)
        host = ray.util.get_node_ip_address()
        self._drafter = await Drafter.start(self._engine, host, runs_ahead=own.has_own_device)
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
