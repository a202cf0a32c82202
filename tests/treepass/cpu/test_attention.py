import pytest
import torch

from treepass.cpu.attention import TorchAttention, TorchMetadata

HEADS, KEY_HEADS, HEAD, BLOCK = 4, 2, 16, 16
PREFIX = list(range(1, 41))


def attend(requests, **options):
    """Each request is its blocks, its length and its number of queries."""
    torch.manual_seed(0)
    cache = torch.randn(100, KEY_HEADS, BLOCK, 2 * HEAD)
    tables, lengths, sizes = zip(*requests, strict=True)
    queries = [
        torch.randn(size, HEADS, HEAD, generator=torch.manual_seed(length))
        for length, size in zip(lengths, sizes, strict=True)
    ]
    table = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, tables)), batch_first=True)
    batch = TorchMetadata(torch.tensor([0, *sizes]).cumsum(0).tolist(), list(lengths), table)
    layer, query = TorchAttention(HEADS, HEAD, 0.25, KEY_HEADS, **options), torch.cat(queries)
    output = layer.forward(None, query, None, None, cache, batch, torch.empty_like(query))
    [spans] = batch.spans_by_window.values()
    return output, [len(span.mask) for span in spans]


@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 640}, {"alibi_slopes": [0.01, 0.02, 0.03, 0.04]}]
)
def test_requests_read_a_shared_prefix_together_and_see_only_their_own_keys(options):
    requests = [
        ([*PREFIX, 50, 51], 661, 21),
        ([*PREFIX, 52], 645, 1),
        ([*PREFIX[:-1], 53, 54], 650, 26),
        ([60, 61], 20, 20),
    ]
    together, sizes = attend(requests, **options)
    assert sizes == [48, 20]
    alone = [attend([request], **options)[0] for request in requests]
    torch.testing.assert_close(together, torch.cat(alone))


def test_long_requests_with_a_short_prefix_stay_apart():
    requests = [([1, *range(start, start + 10)], 170, 154) for start in (10, 20)]
    assert attend(requests)[1] == [154, 154]


def test_attention_by_head_equals_the_fused_one(monkeypatch):
    requests = [(PREFIX, 630, 120)]
    fused, _ = attend(requests)
    monkeypatch.setattr(TorchAttention, "prefers_onednn", True)
    monkeypatch.delattr("treepass.cpu.attention.scaled_dot_product_attention")
    torch.testing.assert_close(attend(requests)[0], fused)
