from types import SimpleNamespace

import pytest
from vllm.config import CompilationConfig

from treepass.config import cards
from treepass.config.arithmetic import choose_arithmetic
from treepass.config.defaults import add_gpu_defaults


@pytest.fixture
def small_card(monkeypatch):
    monkeypatch.setattr(cards, "measure_cards", lambda: [8 * 2**30])


def test_a_small_card_gets_fewer_sequences_and_graphs(small_card):
    args = add_gpu_defaults({})
    graphs = CompilationConfig(**args["compilation_config"])
    assert (args["max_num_seqs"], graphs.prefill_cudagraph_capture_token_sizes[-1]) == (32, 64)
    assert graphs.decode_cudagraph_capture_request_sizes[-1] == 512


@pytest.mark.parametrize(
    ("card_gib", "is_hybrid", "width", "max_tokens"),
    [(80, True, 2560, 4096), (80, True, 4096, 2048), (80, False, 2560, 2048), (24, True, 64, 512)],
)
def test_only_a_narrow_hybrid_on_a_large_card_gets_the_longest_graphs(
    monkeypatch, card_gib, is_hybrid, width, max_tokens
):
    monkeypatch.setattr(cards, "measure_cards", lambda: [card_gib * 2**30])
    model = SimpleNamespace(is_hybrid=is_hybrid, is_attention_free=False)
    model.get_hidden_size = lambda: width
    graphs = add_gpu_defaults({}, model)["compilation_config"]
    assert graphs["prefill_cudagraph_capture_token_sizes"][-1] == max_tokens


def test_a_users_own_sizes_are_kept(small_card):
    own = {"max_num_seqs": 100, "cudagraph_capture_sizes": [1, 2]}
    args = add_gpu_defaults(own)
    assert own.items() <= args.items()
    assert "compilation_config" not in args


@pytest.mark.parametrize(
    ("instructions", "engine_args", "expected"),
    [
        ("avx512_bf16 amx_bf16", {}, "bfloat16"),
        ("avx512_bf16 sse4a", {}, "bfloat16"),
        ("avx512_bf16", {}, "float32"),
        ("avx512_vnni sse4a", {}, "float32"),
        ("avx512_bf16 amx_bf16", {"dtype": "float32"}, "float32"),
        ("avx2", {"quantization": "int8"}, "int8"),
    ],
)
def test_the_processor_chooses_the_arithmetic(monkeypatch, instructions, engine_args, expected):
    capabilities = dict.fromkeys(instructions.split(), True)
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: capabilities)
    assert choose_arithmetic(engine_args, is_drafter=False) == expected


def test_int8_is_refused_beside_another_dtype():
    with pytest.raises(ValueError, match="int8 goes with no dtype but float32"):
        choose_arithmetic({"quantization": "int8", "dtype": "bfloat16"}, is_drafter=False)
