import pytest
from vllm.config import CompilationConfig

from treepass.config import cards
from treepass.config.defaults import add_gpu_defaults


@pytest.fixture
def small_card(monkeypatch):
    monkeypatch.setattr(cards, "measure_cards", lambda: [8 * 2**30])


def test_a_small_card_gets_fewer_sequences_and_graphs(small_card):
    args = add_gpu_defaults({})
    graphs = CompilationConfig(**args["compilation_config"])
    assert (args["max_num_seqs"], graphs.prefill_cudagraph_capture_token_sizes[-1]) == (32, 64)
    assert graphs.decode_cudagraph_capture_request_sizes[-1] == 512


def test_a_users_own_sizes_are_kept(small_card):
    own = {"max_num_seqs": 100, "cudagraph_capture_sizes": [1, 2]}
    args = add_gpu_defaults(own)
    assert own.items() <= args.items()
    assert "compilation_config" not in args
