import os
import pickle
import socket
from functools import cached_property
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu_worker import Worker

from treepass.messages.rollout import Rollout, RolloutResult
from treepass.messages.step import MAX_VERIFIED_ROWS
from treepass.patches import check_patches, patching
from treepass.worker.backends import choose_backends_that_can_run
from treepass.worker.decoder import Decoder
from treepass.worker.draft_runner import DraftRunner
from treepass.worker.obstacles import find_drafter_obstacles
from treepass.worker.speculator import IdleSpeculator


class TreeWorker(Worker):
    model_runner: DraftRunner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_patches("rank")
        super().__init__(*args, **kwargs)

    def _make_model_runner(self) -> DraftRunner:
        assert self.device is not None
        return DraftRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if current_platform.is_cuda():
            choose_backends_that_can_run()
        super().load_model(load_dummy_weights=load_dummy_weights)

    def compile_or_warm_up_model(self) -> Any:
        """vLLM would verify the longest draft for a full batch, and keep the memory of all those
        logits out of the cache. Our scheduler never asks for as many."""
        runner, cap = self.model_runner, warmup._cap_num_warmup_reqs
        if not isinstance(runner.speculator, IdleSpeculator):
            return super().compile_or_warm_up_model()
        most = max(2, max(MAX_VERIFIED_ROWS, runner.max_num_reqs) // runner.decode_query_len)
        with patching(warmup, "_cap_num_warmup_reqs", lambda *args: min(cap(*args), most)):
            return super().compile_or_warm_up_model()

    def list_obstacles(self) -> list[str]:
        return self.model_runner.obstacles

    def count_tappable_layers(self) -> int:
        return len(self.model_runner.taps.layers)

    def list_unused_weights(self, adapter_id: int) -> list[str]:
        """The layers that a LoRA adapter has weights for, and that vLLM would silently skip."""
        manager: Any = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(adapter_id)
        used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        return [name for name, weights in adapter.loras.items() if id(weights) not in used]

    def add_drafter(self, pool: str, pickled_address: bytes) -> bool:
        """Gives whether it is connected."""
        drafting = self.model_runner.drafting
        return bool(drafting and drafting.add_drafter(pool, pickle.loads(pickled_address)))

    def list_drafter_obstacles(self) -> list[str]:
        return find_drafter_obstacles(self.model_runner)

    def roll_out(self, rollout: Rollout) -> RolloutResult:
        return self._decoder.roll_out(rollout)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.model_runner)

    def locate(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()
