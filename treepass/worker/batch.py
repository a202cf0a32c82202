from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch

from tokentree.tree import TokenTree
from treepass.messages.payload import Wanted


@dataclass(eq=False)
class TreeRequest:
    """A worker's state for one request's tree, from its first chunk to its last."""

    tree: TokenTree
    context_len: int
    wanted: Wanted | None = None
    """None for a generation's draft, whose rows vLLM samples."""
    num_layers: int | None = None
    """That it needs, if not all."""
    results: torch.Tensor | None = None
    states: torch.Tensor | None = None
    carried: dict[str, torch.Tensor] = field(default_factory=dict)
    """By recurrent layer, the inputs of earlier chunks that the next one needs."""


@dataclass(frozen=True)
class TreeChunk:
    """Rows `start:stop` of one request's tree, which this step computes."""

    request: TreeRequest
    batch_index: int
    batch_row: int
    """Where row `start` lies among the step's tokens."""
    start: int
    stop: int
    num_context_rows: int = 0
    """The context's tokens in this step, which lie just before `batch_row`."""

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == len(self.request.tree)

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.request.tree)

    @property
    def num_cached_keys(self) -> int:
        """Of its request, from before this step."""
        return self.request.context_len + self.start - self.num_context_rows

    @property
    def batch_end(self) -> int:
        return self.batch_row + self.stop - self.start

    @property
    def batch_rows(self) -> NDArray[np.int64]:
        return np.arange(self.batch_row, self.batch_end)

    @property
    def positions(self) -> NDArray[np.int32]:
        return self.request.tree.depths[self.start : self.stop] + self.request.context_len


def find_chunks(batch: InputBatch, requests: Mapping[str, TreeRequest]) -> list[TreeChunk]:
    chunks = []
    for index, request_id in enumerate(batch.req_ids):
        if request := requests.get(request_id):
            first = int(batch.num_computed_tokens_np[index]) - request.context_len
            # vLLM's own speculation may pad a prompt's last token with placeholders.
            stop = min(first + int(batch.num_scheduled_tokens[index]), len(request.tree))
            start = max(first, 0)
            if start < stop:
                batch_row = int(batch.query_start_loc_np[index]) + start - first
                chunks.append(TreeChunk(request, index, batch_row, start, stop, start - first))
    return chunks


def place_by_depth(positions: torch.Tensor, chunks: list[TreeChunk]) -> None:
    """Give each tree row the position that it would have if its path alone followed the context."""
    moves = np.concatenate([(chunk.batch_rows, chunk.positions) for chunk in chunks], axis=1)
    rows, new_positions = async_tensor_h2d(moves, positions.device, torch.int64)
    positions[rows] = new_positions
