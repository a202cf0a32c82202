from typing import cast

from vllm.v1.worker.gpu_worker import Worker

from treepass.runner import TreeRunner


class TreeWorker(Worker):
    def _make_model_runner(self) -> TreeRunner:
        assert self.device is not None
        return TreeRunner(self.vllm_config, self.device)

    def enable_tree_pass(self) -> list[str]:
        return cast(TreeRunner, self.model_runner).enable_tree_pass()
