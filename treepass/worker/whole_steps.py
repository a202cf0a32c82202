"""Steps of whole decisions, in which a hybrid's recurrent layers run only our kernels."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from treepass.worker.batch import TreeChunk, TreeRequest
from treepass.worker.layers.recurrence import RECURRENT_LAYERS, TreeRecurrence
from treepass.worker.layers.walk import WholeWalks
from treepass.worker.obstacles import list_layers


class WholeStep(NamedTuple):
    """Its size, with any padding."""

    num_rows: int
    num_chunks: int
    stack_depth: int


class WholeSteps:
    def __init__(self, runner: GPUModelRunner, recurrence: TreeRecurrence) -> None:
        self._runner, self._recurrence = runner, recurrence
        self._walks: WholeWalks | None = None
        self.step: WholeStep | None = None
        """The one that is being prepared, if it is of this kind."""

    @property
    def are_possible(self) -> bool:
        return self._walks is not None

    def allow(self) -> None:
        """If the model's layers do."""
        runner = self._runner
        layers: list[Any] = [one for one in list_layers(runner) if type(one) in RECURRENT_LAYERS]
        # A short convolution has no scan, and its stock part is out of our reach.
        if any(isinstance(layer, ShortConv) for layer in layers):
            return
        if len(widths := {layer.conv1d.weight.shape[-1] for layer in layers}) == 1:
            limits = runner.max_num_tokens, runner.max_num_reqs, runner.device
            self._walks = WholeWalks(widths.pop(), *limits)

    def recognise(self, state: BatchReqState, requests: Mapping[str, TreeRequest]) -> None:
        if not self._walks:
            return
        depth = 1
        starts, sizes = state.num_computed_prefill_tokens_np, state.num_scheduled_tokens
        for request_id, start, size in zip(state.req_ids, starts, sizes, strict=True):
            if not ((request := requests.get(request_id)) and request.wanted):
                return
            tree_start = request.context_len - start
            if tree_start < 0 or size != tree_start + len(request.tree):
                return
            depth = max(depth, self._walks.measure_stack(request.tree))
        self.step = WholeStep(state.num_tokens, len(state.req_ids), depth)

    def prepare(self, chunks: list[TreeChunk]) -> None:
        walks = self._walks.write(chunks, *self.step) if self._walks and self.step else None
        self._recurrence.prepare(chunks, walks)

    def pretend(self, step: WholeStep | None) -> None:
        """Prepares a step without trees, or one of padding alone for a graph's capture."""
        self.step = step
        self.prepare([])

    def build_metadata(
        self,
        stock: Callable[..., dict[str, Any]],
        batch: InputBatch,
        mode: object,
        block_tables: object,
        slot_mappings: object,
        all_groups: list[list[AttentionGroup]],
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Leaves out the recurrent layers', which is slow to build and fits no graph."""
        if not self.step:
            return stock(batch, mode, block_tables, slot_mappings, all_groups, *args, **kwargs)
        others = [[group for group in groups if not is_recurrent(group)] for groups in all_groups]
        metadata = stock(batch, mode, block_tables, slot_mappings, others, *args, **kwargs)
        recurrent = (group for groups in all_groups for group in groups if is_recurrent(group))
        names = [name for group in recurrent for name in group.layer_names]
        # A delta net still reads from it how many rows to normalise.
        num_rows, num_chunks, _ = self.step
        return metadata | dict.fromkeys(
            names, GDNAttentionMetadata(num_chunks, num_rows, 0, 0, 0, 0, num_rows)
        )


def is_recurrent(group: AttentionGroup) -> bool:
    return isinstance(group.kv_cache_spec, MambaSpec)
