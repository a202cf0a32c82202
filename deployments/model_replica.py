from typing import TYPE_CHECKING

from ray import serve

from deployments.metrics import EngineMetrics
from deployments.replica import prepare_process
from treepass import check_vllm_version

if TYPE_CHECKING:
    from treepass.engine import Engine


class ModelReplica:
    """A replica that lives and dies with its engine.

    Subclasses import vLLM in their constructors, as routers and the app builder import their files.
    """

    _engine: "Engine"

    def __init__(self) -> None:
        prepare_process()
        check_vllm_version()
        self._replica_id = serve.get_replica_context().replica_id.unique_id
        self._engine_metrics = EngineMetrics()

    async def check_health(self) -> None:
        if self._engine.is_dead:
            raise RuntimeError("the engine process has died")
        # Serve calls this every few seconds, which is as often as gauges need it.
        self._engine_metrics.running_sequences.set(self._engine.load.num_running)
        self._engine_metrics.cache_use.set(self._engine.load.cache_use)

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.shutdown()
