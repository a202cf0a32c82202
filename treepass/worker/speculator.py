"""The speculative method that vLLM sees. It proposes nothing: the runner fetches drafts."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig


class IdleSpeculatorConfig(SpeculatorConfig):
    speculator_class = "treepass.worker.speculator.IdleSpeculator"


class IdleSpeculator(BaseSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        shape = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
        self._nothing = torch.full(shape, -1, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(self, input_batch: InputBatch, *_: Any, **__: Any) -> torch.Tensor:
        return self._nothing[: input_batch.num_reqs]
