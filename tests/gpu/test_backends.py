"""The backend that each card would get without a CUDA toolkit, by vLLM's own rules."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.selector import AttentionSelectorConfig

from treepass.worker import backends

# The card, its cache's type, vLLM's choice, and ours.
CHOICES = [
    ((10, 0), "auto", "FlashInferBackend", "FlashAttentionBackend"),
    ((10, 0), "fp8", "FlashInferBackend", "FlashAttentionBackend"),
    ((12, 0), "fp8", "FlashInferBackend", "TritonAttentionBackend"),
    ((8, 9), "fp8", "FlashInferBackend", "TritonAttentionBackend"),
    ((8, 0), "auto", "FlashAttentionBackend", "FlashAttentionBackend"),
    ((8, 0), "fp8", "FlashInferBackend", "FlashInferBackend"),
]


@pytest.mark.parametrize(("capability", "cache_type", "stock", "ours"), CHOICES)
def test_flashinfer_is_taken_only_where_nothing_else_runs_and_then_gets_a_toolkit(
    monkeypatch, capability, cache_type, stock, ours
):
    toolkits = []
    monkeypatch.setattr(backends, "has_flashinfer", lambda: False)
    monkeypatch.setattr(backends, "use_toolkit_of_wheels", lambda: toolkits.append(1))
    card = classmethod(lambda *_, **__: DeviceCapability(*capability))
    monkeypatch.setattr(type(current_platform), "get_device_capability", card)
    # Setting it to itself has it restored afterwards.
    monkeypatch.setattr(
        current_platform, "get_attn_backend_cls", current_platform.get_attn_backend_cls
    )

    def choose():
        wanted = AttentionSelectorConfig(128, torch.bfloat16, cache_type, block_size=16)
        with set_current_vllm_config(VllmConfig()):
            return current_platform.get_attn_backend_cls(None, wanted, 32).rpartition(".")[2]

    assert choose() == stock
    backends.choose_backends_that_can_run()
    assert choose() == ours
    assert bool(toolkits) == (ours == "FlashInferBackend")
