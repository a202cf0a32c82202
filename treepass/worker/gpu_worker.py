import os
import socket
from typing import cast

from vllm.v1.worker.gpu_worker import Worker

from treepass.worker.draft_runner import DraftRunner


class TreeWorker(Worker):
    def _make_model_runner(self) -> DraftRunner:
        assert self.device is not None
        return DraftRunner(self.vllm_config, self.device)

    def list_obstacles(self) -> list[str]:
        return cast(DraftRunner, self.model_runner).obstacles

    def locate(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()
