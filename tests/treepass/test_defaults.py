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
