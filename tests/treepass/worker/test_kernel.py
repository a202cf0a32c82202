"""The Triton kernel against dense attention: compiled on a GPU, and interpreted without one."""

import pytest
import torch
from treepass.worker.kernel import TreeTiles, attend_tree_rows

from tests.support.engines import HAS_GPU, random_query
from treepass.payload import find_payload, tree_params
from treepass.worker.batch import TreeChunk, TreeRequest

DEVICE = "cuda" if HAS_GPU else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="the interpreter has no bfloat16")


def make_chunks():
    """A whole tree, a middle chunk, a last row alone, and a second use of the first tree."""
    small, large = (find_payload(tree_params(random_query(1, n, 8))) for n in (6, 40))
    last = len(large.tree)
    spans = [(small, 1, 0, len(small.tree)), (large, 70, 20, 91), (large, 16, last - 1, last)]
    chunks, row = [], 0
    for index, (payload, context_len, start, stop) in enumerate([*spans, (small, 33, 0, 4)]):
        row += 3  # rows that are not the tree's
        chunks.append(TreeChunk(TreeRequest(payload.tree, context_len), index, row, start, stop))
        row += stop - start
    return chunks, row + 2


def dense_attention(query, cache, blocks, chunk):
    context_len = chunk.request.context_len
    entries = cache[blocks].transpose(0, 1).flatten(1, 2)[:, : context_len + chunk.stop]
    keys, values = entries.double().chunk(2, -1)
    sees = torch.ones(chunk.stop - chunk.start, context_len + chunk.stop, dtype=torch.bool)
    sees[:, context_len:] = torch.from_numpy(chunk.request.tree.mask(chunk.start, chunk.stop))
    queries = query[chunk.batch_rows].double().transpose(0, 1)
    return torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, sees.to(DEVICE), enable_gqa=True
    ).transpose(0, 1)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
)
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_size", "block_size", "is_token_major"),
    [(2, 2, 64, 16, False), (6, 2, 80, 16, True), (4, 1, 128, 64, True), (1, 1, 256, 32, False)],
)
def test_tree_rows_equal_dense_attention_and_others_are_untouched(
    dtype, num_heads, num_kv_heads, head_size, block_size, is_token_major
):
    torch.manual_seed(0)
    chunks, num_tokens = make_chunks()
    options = {"dtype": dtype, "device": DEVICE}
    table = torch.randperm(4 * 16, dtype=torch.int32, device=DEVICE).view(4, 16)
    cache = torch.randn(table.numel(), num_kv_heads, block_size, 2 * head_size, **options)
    if is_token_major:
        cache = cache.transpose(1, 2).contiguous().transpose(1, 2)
    # As in a model, the queries are a slice of a wider projection.
    query = torch.randn(num_tokens, 2 * num_heads, head_size, **options)[:, :num_heads]
    output = torch.full(query.shape, 7.0, **options)
    expected = output.double()
    for chunk in chunks:
        expected[chunk.batch_rows] = dense_attention(query, cache, table[chunk.batch_index], chunk)

    tiles = TreeTiles(table, num_heads // num_kv_heads, num_tokens)
    for step in (chunks[::-1], [], chunks):
        tiles.cut(step)
    attend_tree_rows(query, cache, output, head_size**-0.5, tiles)
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=TOLERANCES[dtype])
