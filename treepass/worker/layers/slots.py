"""Where the recurrent states of a step's chunks lie in the cache."""

from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from treepass.worker.batch import TreeChunk
from treepass.worker.layers.walk import Walks


class StateSlots:
    """Its tables never move, as a CUDA graph needs. It lasts as long as one KV cache."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner, self._num_chunks = runner, 0
        groups = enumerate(runner.kv_cache_config.kv_cache_groups)
        self._groups = {i: g for i, g in groups if is_mamba_group(g)}
        self._tables: dict[str, torch.Tensor] = {}
        for group in self._groups.values():
            table = torch.zeros(runner.max_num_reqs, dtype=torch.int32, device=runner.device)
            self._tables |= dict.fromkeys(group.layer_names, table)

    def __getitem__(self, layer: Any) -> torch.Tensor:
        """Each chunk's. It is -1 where a whole walk starts from no state."""
        return self._tables[layer.prefix][: self._num_chunks]

    def write(self, chunks: list[TreeChunk], whole: Walks | None) -> None:
        """With prefix caching, a state lies in the block of its request's last token."""
        if not self._groups:
            return
        runner = self._runner
        self._num_chunks = len(whole.starts) - 1 if whole else len(chunks)
        places = np.zeros((3, self._num_chunks), np.int64)
        for index, chunk in enumerate(chunks):
            last_token = chunk.request.context_len + chunk.stop - 1
            has_state = not whole or chunk.num_cached_keys > 0
            places[:, index] = chunk.batch_index, last_token, has_state
        rows, last_tokens, has_states = async_tensor_h2d(places, runner.device)
        is_empty = has_states == 0
        for index, group in self._groups.items():
            blocks = runner.block_tables.input_block_tables[index]
            has_blocks = runner.cache_config.enable_prefix_caching
            slots = blocks[rows, last_tokens // group.block_size if has_blocks else 0]
            self._tables[group.layer_names[0]][: len(slots)] = slots.masked_fill_(is_empty, -1)
