"""The Triton kernels against the PyTorch ones, which `test_families.py` holds to `transformers`."""

from itertools import pairwise

import pytest
import torch

from tests.support.chunks import DEVICE
from tests.support.engines import random_query
from tests.support.mixes import draw_long_branches
from treepass.cpu.scan import TORCH_KERNELS, Scan
from treepass.worker.batch import TreeChunk, TreeRequest
from treepass.worker.layers import recurrence_kernels
from treepass.worker.layers.recurrence import ScanInputs
from treepass.worker.layers.recurrence_kernels import TRITON_KERNELS
from treepass.worker.layers.walk import Walks, WholeWalks

NUM_TOKENS = 60


@pytest.fixture
def walks():
    torch.manual_seed(0)
    tree = random_query(1, 12, 5).tree
    first = TreeChunk(TreeRequest(tree, 2), 0, 2, 0, len(tree), 2)
    resumed = TreeChunk(TreeRequest(tree, 40), 1, first.batch_end + 1, 9, 20)
    walks = Walks.of([first, resumed], 4, DEVICE)
    assert walks.stack_depth > 1
    return walks


def random(*shape):
    return torch.randn(shape, device=DEVICE)


@pytest.mark.parametrize(("has_bias", "has_silu"), [(True, True), (False, False)])
def test_the_convolution(walks, has_bias, has_silu):
    args = random(NUM_TOKENS, 310), walks, random(300, 4), random(300) if has_bias else None
    ours, expected = (k.convolve(*args, has_silu) for k in (TRITON_KERNELS, TORCH_KERNELS))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(
    ("is_delta_rule", "key_size", "value_size"), [(True, 128, 32), (False, 24, 20)]
)
def test_the_scan(walks, monkeypatch, is_delta_rule, key_size, value_size):
    # So little that programs take several tiles each.
    monkeypatch.setattr(recurrence_kernels, "_STACK_BYTES", 2**16)
    num_nodes = len(walks.taps)
    mixed = random(num_nodes, 2 * key_size + 2 * value_size)
    query, key, value = mixed.tensor_split([key_size, 2 * key_size], 1)
    gates = -random(num_nodes, 2).abs(), random(num_nodes, 2).sigmoid()
    inputs = ScanInputs(
        query[:, None], key[:, None], value.unflatten(1, (2, -1)), *gates, is_delta_rule
    )
    # As in vLLM's cache, a block holds more than this state.
    states = random(5, 3, value_size, key_size)[:, :2]
    before, slots = states.clone(), torch.tensor([3, 1], dtype=torch.int32, device=DEVICE)
    ours, expected = torch.full((2, NUM_TOKENS, 2, value_size), 7.0, device=DEVICE)
    TRITON_KERNELS.scan(inputs, walks, states, slots, ours)
    TORCH_KERNELS.scan(inputs, walks, states, slots, expected)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    assert states.equal(before)


@pytest.mark.parametrize("is_whole", [False, True])
def test_long_branches_scanned_as_paths_give_what_a_walk_does(is_whole):
    tree, short = draw_long_branches(0).tree, random_query(1, 12, 5).tree
    first = TreeChunk(TreeRequest(tree, 30), 0, 20, 0, len(tree), 20)
    if is_whole:
        second = TreeChunk(TreeRequest(short, 9), 1, first.batch_end + 9, 0, len(short), 9)
        walks = WholeWalks(4, 4096, 4, DEVICE).write([first, second], second.batch_end + 5, 3, 8)
    else:
        second = TreeChunk(TreeRequest(tree, 40), 1, first.batch_end + 1, 500, 900)
        walks = Walks.of([first, second], 4, DEVICE)
    query, key, value = random(3, len(walks.taps), 1, 4)
    inputs = ScanInputs(
        query, key, value, -random(len(key), 1).abs() / 99, random(len(key), 1).sigmoid(), True
    )
    states, slots = random(3, 1, 4, 4), torch.arange(len(walks.starts) - 1, device=DEVICE)
    found, expected = torch.zeros(2, second.batch_end, 1, 4, device=DEVICE)
    TORCH_KERNELS.scan(inputs, walks, states, slots, expected)

    paths, scan, scanned = walks.paths, Scan(inputs), []
    for chunk, (start, end) in zip(paths.chunks, pairwise(paths.starts), strict=True):
        state = states[chunk].clone()
        scanned += [scan.advance(state, node) for node in paths.nodes[start:end]]
    found[paths.rows] = torch.stack(scanned)[paths.places]
    torch.testing.assert_close(found, expected)
