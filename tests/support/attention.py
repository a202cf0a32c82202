"""One layer's step with random numbers, and dense attention to compare kernels with."""

from dataclasses import dataclass, replace

import torch

from tests.support.chunks import DEVICE, SPANS, make_chunks
from treepass.worker.layers.attention_kernel import PagedCache, attend_tree, choose_tile
from treepass.worker.layers.settings import AttentionSettings
from treepass.worker.layers.tiles import Tiling, TreeTiles

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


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
    spans: tuple = SPANS
    gap: int = 3

    def __post_init__(self):
        torch.manual_seed(0)
        self.settings = replace(self.settings, scale=self.head_size**-0.5)
        self.chunks, num_tokens = make_chunks(self.spans, self.gap)
        options = {"dtype": self.dtype, "device": DEVICE}
        longest = max(context_len + len(tree) for tree, context_len, *_ in self.spans)
        size = len(self.chunks) * (longest // self.block_size + 1)
        table = torch.randperm(size, dtype=torch.int32, device=DEVICE).view(len(self.chunks), -1)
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

    def assert_kernel_is_exact(self, log_sums=None, may_hide_all=False):
        expected, hides_keys = self.output.double(), log_sums is not None
        for chunk, nodes, rows in self.list_rows(has_context_rows=hides_keys):
            expected[rows], _ = self.attend_densely(chunk, nodes)
        tile = choose_tile(self.head_size, self.dtype)
        tiling = Tiling(self.num_heads // self.num_kv_heads, tile.num_rows, hides_keys)
        tiles = TreeTiles(tiling, len(self.chunks), len(self.query), DEVICE)
        for chunks in (self.chunks[::-1], [], self.chunks):
            tiles.cut(chunks, may_hide_all)
        attend_tree(self.query, self.cache, self.output, self.settings, tiles, log_sums)
        tolerance = TOLERANCES[self.dtype]
        torch.testing.assert_close(self.output.double(), expected, rtol=0, atol=tolerance)
