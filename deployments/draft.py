from typing import Any

from deployments.autoscaling import Peak
from deployments.config import DraftConfig
from deployments.messages import DraftCall, DraftReply
from deployments.model_replica import ModelReplica


class Draft(ModelReplica):
    """One replica of the draft model. Its engine batches the calls of every target."""

    async def __init__(self, config: DraftConfig, engine_args: dict[str, Any]) -> None:  # type: ignore[misc]
        super().__init__()
        from treepass.config import Duties
        from treepass.drafter import Drafter
        from treepass.engine import Engine

        engine = await Engine.start(config.model, engine_args, duties=Duties(is_drafter=True))
        self._take_engine(engine, config.model)
        self._drafter = Drafter(engine.llm)
        await self._drafter.warm_up()
        self._sequences = Peak()

    async def draft(self, call: DraftCall) -> DraftReply:
        await self.check_health()
        with self._sequences.add(len(call.asks)):
            try:
                return DraftReply(await self._drafter.draft_all(call.asks), self._replica_id)
            except Exception as error:
                # vLLM's exceptions do not all survive pickling.
                raise RuntimeError(f"drafting failed with {type(error).__name__}") from None

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {
            "queued_tokens": self._queued_tokens.take(),
            "running_sequences": self._sequences.take(),
        }
