"""The Triton kernel against dense attention: compiled on a GPU, and interpreted without one."""

from dataclasses import dataclass, replace

import pytest
import torch

from tests.support.chunks import DEVICE, make_chunks
from tests.support.engines import HAS_GPU
from treepass.worker.layers.attention import attend_older_keys
from treepass.worker.layers.attention_kernel import PagedCache, attend_tree, choose_tile
from treepass.worker.layers.settings import AttentionSettings
from treepass.worker.layers.tiles import Tiling, TreeTiles

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
PER_HEAD = torch.tensor([0.1, 3.0, 0.02, 0.5], device=DEVICE)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs bfloat16 or FlashAttention")


@dataclass
class Step:
    dtype: torch.dtype = torch.float32
    num_heads: int = 4
    num_kv_heads: int = 2
    head_size: int = 32
    block_size: int = 16
    is_token_major: bool = False
    settings: AttentionSettings = AttentionSettings(1.0)  # noqa: RUF009
    is_query_fp8: bool = False

    def __post_init__(self):
        torch.manual_seed(0)
        self.settings = replace(self.settings, scale=self.head_size**-0.5)
        self.chunks, num_tokens = make_chunks()
        options = {"dtype": self.dtype, "device": DEVICE}
        table = torch.randperm(4 * 16, dtype=torch.int32, device=DEVICE).view(4, 16)
        shape = table.numel(), self.num_kv_heads, self.block_size, 2 * self.head_size
        entries = torch.randn(shape, **options)
        if self.is_token_major:
            entries = entries.transpose(1, 2).contiguous().transpose(1, 2)
        # As in a model, the queries are a slice of a wider projection.
        wide = torch.randn(num_tokens, 2 * self.num_heads, self.head_size, **options)
        self.query = wide[:, : self.num_heads]
        self.output = torch.full(self.query.shape, 7.0, **options)
        scales = torch.ones(3, 1, device=DEVICE)
        if fp8 := self.settings.fp8_dtype:
            entries = entries.to(fp8)
            scales = torch.tensor([[1.0, 1.0], [0.5, 1.5], [0.3, 0.7]], device=DEVICE)
        if self.is_query_fp8:
            self.query, scales[0] = self.query.to(torch.float8_e4m3fn), 0.6
        self.cache = PagedCache(entries, table, *scales)

    def attend_densely(self, chunk, nodes, num_hidden_keys=0):
        """The output of these nodes, of which the context's are negative, and their log-sums."""
        settings, tree, context_len = self.settings, chunk.request.tree, chunk.request.context_len
        entries = self.cache.entries.double()[self.cache.block_table[chunk.batch_index]]
        keys, values = entries.transpose(0, 1).flatten(1, 2).chunk(2, -1)
        keys = keys * (self.cache.query_scale * self.cache.key_scale)[:, None, None]
        values = values * self.cache.value_scale[:, None, None]
        size, rows = context_len + len(tree), context_len + nodes
        keys, values = (
            x[:, :size].repeat_interleave(self.num_heads // len(x), 0) for x in (keys, values)
        )
        sees = torch.ones(size, size, dtype=torch.bool).tril(-num_hidden_keys)
        sees[context_len:, context_len:] &= torch.from_numpy(tree.mask())
        positions = torch.tensor([*range(context_len), *(context_len + tree.depths)])
        distances = positions[:, None] - positions
        sees &= distances < (settings.window or size)
        sees &= distances <= (positions % (settings.chunk_size or size))[:, None]

        queries = self.query.double()[chunk.batch_row - chunk.start + nodes].transpose(0, 1)
        scores = queries @ keys.mT * settings.scale
        if settings.soft_cap:
            scores = (scores / settings.soft_cap).tanh() * settings.soft_cap
        if settings.alibi_slopes is not None:
            scores -= settings.alibi_slopes[:, None, None] * distances[rows].to(DEVICE)
        scores = scores.masked_fill(~sees[rows].to(DEVICE), -torch.inf)
        log_sums = scores.logsumexp(-1)
        if settings.sinks is not None:
            log_sums = log_sums.logaddexp(settings.sinks[:, None].double())
        return ((scores - log_sums[..., None]).exp() @ values).transpose(0, 1), log_sums

    def list_rows(self, has_context_rows):
        for chunk in self.chunks:
            nodes = torch.arange(
                chunk.start - has_context_rows * chunk.num_context_rows, chunk.stop
            )
            yield chunk, nodes, chunk.batch_row - chunk.start + nodes

    def assert_kernel_is_exact(self, log_sums=None):
        expected, has_context_rows = self.output.double(), log_sums is not None
        for chunk, nodes, rows in self.list_rows(has_context_rows):
            expected[rows], _ = self.attend_densely(chunk, nodes)
        tile = choose_tile(self.head_size, self.dtype)
        tiling = Tiling(self.num_heads // self.num_kv_heads, tile.num_rows, has_context_rows)
        tiles = TreeTiles(tiling, len(self.chunks), len(self.query), DEVICE)
        for chunks in (self.chunks[::-1], [], self.chunks):
            tiles.cut(chunks)
        attend_tree(self.query, self.cache, self.output, self.settings, tiles, log_sums)
        tolerance = TOLERANCES[self.dtype]
        torch.testing.assert_close(self.output.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
)
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 64, 16, False), (6, 2, 80, 48, True), (4, 1, 128, 64, True), (1, 1, 512, 32, False)],
)
def test_tree_rows_equal_dense_attention_and_others_are_untouched(dtype, shape):
    Step(dtype, *shape).assert_kernel_is_exact()


FEATURES = {
    "plain": {},
    "soft cap": {"soft_cap": 2.0},
    "sinks": {"sinks": PER_HEAD.bfloat16()},
    "e4m3": {"fp8_dtype": torch.float8_e4m3fn},
    "e5m2": {"fp8_dtype": torch.float8_e5m2},
    "window": {"window": 24},
    "window shorter than a path": {"window": 3},
    "chunks": {"chunk_size": 18},
    "ALiBi": {"alibi_slopes": PER_HEAD},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_equals_dense_attention(feature):
    settings = AttentionSettings(1.0, **FEATURES[feature])
    Step(settings=settings, is_query_fp8=feature == "e4m3").assert_kernel_is_exact()


@pytest.mark.parametrize("feature", ["plain", "soft cap", "sinks", "e4m3"])
def test_the_latest_keys_are_added_to_the_older_ones(feature):
    step = Step(settings=AttentionSettings(1.0, **FEATURES[feature]))
    log_sums = torch.full((step.num_heads, len(step.query)), torch.nan, device=DEVICE)
    for chunk, nodes, rows in step.list_rows(has_context_rows=True):
        output, sums = step.attend_densely(chunk, nodes, num_hidden_keys=chunk.stop)
        step.output[rows], log_sums[:, rows] = output.float(), sums.float()
    step.assert_kernel_is_exact(log_sums)


@needs_gpu
@pytest.mark.parametrize("feature", ["plain", "soft cap", "sinks"])
def test_the_latest_keys_are_added_to_flash_attentions(feature):
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    settings = AttentionSettings(1.0, **FEATURES[feature])
    step = Step(torch.bfloat16, head_size=64, is_token_major=True, settings=settings)
    log_sums = torch.zeros(step.num_heads, len(step.query), device=DEVICE)
    keys, values = step.cache.entries.transpose(1, 2).chunk(2, -1)

    def ints(*numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)

    for chunk, _, rows in step.list_rows(has_context_rows=True):
        span = slice(rows[0], rows[-1] + 1)
        options = {
            "q": step.query[span],
            "out": step.output[span],
            "cu_seqlens_q": ints(0, len(rows)),
            "max_seqlen_q": len(rows),
            "seqused_k": ints(chunk.request.context_len + chunk.stop),
            "max_seqlen_k": 256,
            "block_table": step.cache.block_table[chunk.batch_index, None],
            "softcap": settings.soft_cap or 0.0,
            "s_aux": settings.sinks,
            "fa_version": get_flash_attn_version(),
        }
        log_sums[:, span] = attend_older_keys(
            lambda o=options: flash_attn.flash_attn_varlen_func(k=keys, v=values, causal=True, **o),
            ints(chunk.stop),
        )
    step.assert_kernel_is_exact(log_sums)
