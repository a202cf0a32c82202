"""The Triton kernels against the PyTorch ones, which `test_families.py` holds to `transformers`."""

import pytest
import torch

from tests.support.chunks import DEVICE
from tests.support.engines import HAS_GPU, random_query
from tests.support.mixes import draw_long_branches
from tokentree.tree import TokenTree
from treepass.cpu.scan import convolve_tree, scan_tree
from treepass.worker.batch import TreeChunk, TreeRequest
from treepass.worker.layers import scan_kernel
from treepass.worker.layers.convolution_kernel import convolve
from treepass.worker.layers.recurrence import ScanInputs
from treepass.worker.layers.walk import Walks, WholeWalks

pytestmark = pytest.mark.gpu
NUM_TOKENS = 1700
SMALL, BUSHY, LONG = (
    query.tree for query in (random_query(1, 12, 5), random_query(1, 60, 8), draw_long_branches(0))
)
# Every node of its spine is needed again on the way back.
COMB = TokenTree.pack([(*[1] * depth, 2) for depth in reversed(range(36))])[0]


def walk_in_part(tree):
    first = TreeChunk(TreeRequest(tree, 2), 0, 2, 0, len(tree), 2)
    resumed = TreeChunk(
        TreeRequest(tree, 40), 1, first.batch_end + 1, len(tree) // 2, len(tree) - 2
    )
    return Walks.of([first, resumed], 4, DEVICE)


def walk_whole(tree):
    first = TreeChunk(TreeRequest(tree, 80), 0, 70, 0, len(tree), 70)
    cached = TreeChunk(TreeRequest(SMALL, 9), 1, first.batch_end, 0, len(SMALL))
    walks = WholeWalks(4, NUM_TOKENS, 4, DEVICE)
    depth = max(map(walks.measure_stack, (tree, SMALL)))
    return walks.write([first, cached], cached.batch_end + 5, 3, depth)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def draw_inputs(walks, key_size, value_size, is_delta_rule, dtype=torch.float32):
    mixed = random(len(walks.taps), 2 * key_size + 2 * value_size).to(dtype)
    query, key, value = mixed.tensor_split([key_size, 2 * key_size], 1)
    # One head forgets at once, and the other remembers a whole path.
    log_decay = -random(len(mixed), 2).abs() * mixed.new_tensor([1, 0.01])
    gates = log_decay, random(len(mixed), 2).sigmoid() / (1 if is_delta_rule else key_size)
    return ScanInputs(
        query[:, None], key[:, None], value.unflatten(1, (2, -1)), *gates, is_delta_rule
    )


def scan_both_ways(inputs, walks):
    value_size, key_size = inputs.value.shape[2], inputs.key.shape[2]
    # As in vLLM's cache, a block holds more than this state.
    states = random(5, 3, value_size, key_size)[:, :2]
    slots = torch.tensor([3, -1, 0][: len(walks.starts) - 1], dtype=torch.int32, device=DEVICE)
    ours, expected = torch.full((2, NUM_TOKENS, 2, value_size), 0.5, device=DEVICE)
    before = states.clone()
    scan_kernel.scan(inputs, walks, states, slots, ours)
    assert states.equal(before)
    scan_tree(inputs, walks, states, slots, expected)
    return ours, expected


@pytest.mark.parametrize(("has_bias", "has_silu"), [(True, True), (False, False)])
def test_the_convolution(has_bias, has_silu):
    taps = walk_whole(SMALL).taps
    inputs = random(len(taps), 310), random(taps.max() - len(taps), 300), taps
    args = *inputs, random(300, 4), random(300) if has_bias else None, has_silu
    torch.testing.assert_close(convolve(*args), convolve_tree(*args))


@pytest.mark.parametrize(
    ("is_delta_rule", "key_size", "value_size"), [(True, 128, 32), (False, 24, 20)]
)
def test_the_scan(monkeypatch, is_delta_rule, key_size, value_size):
    # So little that programs take several tiles each.
    monkeypatch.setattr(scan_kernel, "_STACK_BYTES", 2**14)
    walks = walk_in_part(BUSHY)
    assert walks.stack_depth > 1
    inputs = draw_inputs(walks, key_size, value_size, is_delta_rule)
    torch.testing.assert_close(*scan_both_ways(inputs, walks), rtol=0, atol=1e-4)


@pytest.mark.parametrize("walk", [walk_in_part, walk_whole])
@pytest.mark.parametrize("tree", [SMALL, LONG, COMB], ids=["small", "long", "comb"])
def test_the_scan_takes_any_shape(tree, walk):
    walks = walk(tree)
    inputs = draw_inputs(walks, 8, 4, is_delta_rule=True)
    torch.testing.assert_close(*scan_both_ways(inputs, walks), rtol=0, atol=1e-4)


def test_a_steep_decay_overflows_nowhere_in_a_step_shorter_than_a_segment():
    tree = TokenTree.pack([(1, 2)])[0]
    chunk = TreeChunk(TreeRequest(tree, 9), 0, 9, 0, 2, 9)
    walks = WholeWalks(4, 11, 1, DEVICE).write([chunk], 11, 1, 1)
    inputs = draw_inputs(walks, 8, 4, is_delta_rule=True)
    inputs.log_decay[:, 0] = -40
    torch.testing.assert_close(*scan_both_ways(inputs, walks), rtol=0, atol=1e-4)


# Triton's interpreter cannot multiply bfloat16.
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + HAS_GPU], ids=str)
@pytest.mark.parametrize("are_keys_alike", [False, True])
def test_the_scan_rounds_little_in_16_bits_even_where_a_token_repeats(dtype, are_keys_alike):
    walks = walk_whole(BUSHY)
    inputs = draw_inputs(walks, 128, 128, True, dtype)
    if are_keys_alike:
        inputs.key[1:], inputs.rate[:] = inputs.key[0], 0.99
    ours, expected = scan_both_ways(inputs, walks)
    rows = walks.moves[: walks.segments[:, 1].max(), 0]
    assert (ours - expected).norm() < 2 * torch.finfo(dtype).eps * expected[rows].norm()
