"""Tree rows in attention layers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from treepass.patches import check_patches, patch
from treepass.worker.batch import TreeChunk
from treepass.worker.layers.attention_kernel import PagedCache, attend_tree, choose_tile
from treepass.worker.layers.settings import AttentionSettings, has_bidirectional_images
from treepass.worker.layers.tiles import Tiling, TreeTiles, count_hidden_keys


class TreeAttention:
    """Stands between the layers and their backends. It lasts as long as one KV cache."""

    def __init__(self, runner: GPUModelRunner, layers: list[Attention]) -> None:
        self._runner = runner
        self.chunks: list[TreeChunk] = []
        self.block_tables = {
            name: runner.block_tables.input_block_tables[group.kv_cache_group_id]
            if group.kernel_block_table is None
            else group.kernel_block_table[0]
            for groups in runner.attn_groups
            for group in groups
            for name in group.layer_names
        }
        """By layer, in the blocks of that layer's own view of the cache."""
        for layer in layers:
            stock = partial(type(layer.impl).forward, layer.impl)
            patch(layer.impl, "forward", partial(self._attend, stock, AttentionSettings.of(layer)))

    def prepare(self, batch: InputBatch, chunks: list[TreeChunk]) -> None:
        self.chunks = chunks

    def _attend(self, *args: Any, **options: Any) -> Tensor:
        """Is given the stock function, the layer's settings, and then that function's arguments."""
        raise NotImplementedError


class KernelAttention(TreeAttention):
    """On a GPU, the stock backend runs first, and our kernel then corrects its output.

    FlashAttention reports its softmax's sums. So it is shown only the keys that are further back
    than the tree is long, which need no mask, and the kernel adds the rest: a long prefix is read
    once. After any other backend, where distance matters, or if no key can be hidden, the kernel
    redoes the tree's rows.
    """

    def __init__(self, runner: GPUModelRunner, layers: list[Attention]) -> None:
        super().__init__(runner, layers)
        # Hiding keys would move an image's mask.
        is_causal = not has_bidirectional_images(runner.model_config)
        tilings = {layer.layer_name: _choose_tiling(layer, is_causal) for layer in layers}
        limits = runner.max_num_reqs, runner.max_num_tokens, runner.device
        self._all_tiles = {tiling: TreeTiles(tiling, *limits) for tiling in set(tilings.values())}
        self._tiles = {name: self._all_tiles[tiling] for name, tiling in tilings.items()}
        self._num_hidden_keys = torch.zeros_like(runner.input_buffers.seq_lens)
        versions = {getattr(layer.impl, "vllm_flash_attn_version", None) for layer in layers}
        self._may_hide_all = versions == {3}
        if any(tiling.hides_keys for tiling in self._all_tiles):
            _install_key_hider()

    def prepare(self, batch: InputBatch, chunks: list[TreeChunk]) -> None:
        if chunks or self.chunks:
            for tiles in self._all_tiles.values():
                tiles.cut(chunks, self._may_hide_all)
            counts = np.zeros(len(self._num_hidden_keys), np.int32)
            for chunk in chunks:
                counts[chunk.batch_index] = count_hidden_keys(chunk, self._may_hide_all)
            async_tensor_h2d(counts, out=self._num_hidden_keys)
        super().prepare(batch, chunks)

    def _attend(
        self,
        stock: Callable[..., Tensor],
        settings: AttentionSettings,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: object,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        run_stock = partial(stock, layer, query, key, value, kv_cache, metadata, output, **options)
        is_capturing = getattr(self._runner.cudagraph_manager, "is_capturing_mixed", False)
        if metadata is None or not (self.chunks or is_capturing):
            return run_stock()
        tiles, log_sums = self._tiles[layer.layer_name], None
        if tiles.tiling.hides_keys:
            log_sums = attend_older_keys(run_stock, self._num_hidden_keys)
        else:
            run_stock()
        scales = layer._q_scale, layer._k_scale, layer._v_scale
        paged = PagedCache(kv_cache, self.block_tables[layer.layer_name], *scales)
        attend_tree(query, paged, output, settings, tiles, log_sums)
        return output


def attend_older_keys(run_backend: Callable[[], object], num_hidden_keys: Tensor) -> Tensor:
    """Run FlashAttention's backend with so many of each row's latest keys hidden, by request.

    Returns the log of each softmax's sum, as [heads, tokens].
    """
    hider = _install_key_hider()
    hider.num_hidden_keys, hider.log_sums = num_hidden_keys, []
    try:
        run_backend()
    finally:
        hider.num_hidden_keys = None
    [log_sums], hider.log_sums = hider.log_sums, []
    return log_sums.contiguous()


class _KeyHider:
    """Stands in for FlashAttention's function, and changes a call only while keys are hidden."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self._stock = stock
        self.num_hidden_keys: Tensor | None = None
        self.log_sums: list[Tensor] = []

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self.num_hidden_keys is None:
            return self._stock(*args, **options)
        # Its causal mask is aligned to the last key, so every row's view moves back alike.
        lengths = options.pop("seqused_k")
        shorter = lengths - self.num_hidden_keys[: len(lengths)]
        results = self._stock(*args, seqused_k=shorter, return_softmax_lse=True, **options)
        self.log_sums.append(results[1])
        return results[0]


@cache
def _install_key_hider() -> _KeyHider:
    from vllm.v1.attention.backends import flash_attn

    check_patches("flash_attention")
    hider = _KeyHider(flash_attn.flash_attn_varlen_func)  # type: ignore[attr-defined]
    patch(flash_attn, "flash_attn_varlen_func", hider)
    return hider


def _choose_tiling(layer: Attention, is_causal: bool) -> Tiling:
    is_flash = type(layer.impl).__name__ == "FlashAttentionImpl"
    return Tiling(
        layer.num_heads // layer.num_kv_heads,
        choose_tile(max(layer.head_size, layer.head_size_v), layer.dtype).num_rows,
        hides_keys=is_flash and is_causal and not AttentionSettings.of(layer).uses_distance,
    )
