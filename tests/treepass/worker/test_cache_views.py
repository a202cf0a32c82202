import pytest
import torch
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from treepass.worker.cache_views import view_for_copying

NUM_BLOCKS = 5


@pytest.mark.parametrize(
    ("layers", "num_views"), [([0], 1), ([2, 0, 1, 1], 1), ([1, 3], 1), ([0, 1, 3], 3)]
)
def test_the_views_copy_a_block_of_every_layer_and_nothing_else(layers, num_views):
    buffer = torch.rand(4, NUM_BLOCKS, 2, 3)
    expected = buffer.clone()
    expected[layers, 4] = expected[layers, 1]
    views = view_for_copying(buffer[layer].transpose(1, 2) for layer in layers)
    copy_kv_cache_blocks_inplace(views, NUM_BLOCKS, [(1, 4)])
    assert len(views) == num_views
    assert buffer.equal(expected)
