import pytest
import torch

from tests.support.engines import HAS_GPU

MAJOR = torch.cuda.get_device_capability()[0] if HAS_GPU else 0
# The generations of cards that have each backend.
CARDS = {
    "FLASH_ATTN2": range(8, 13),
    "FLASH_ATTN3": [9],
    "FLASH_ATTN4": [9, 10, 11],
    "FLASHINFER": range(8, 13),
}


def choose_backend(backend):
    """Engine arguments for the backend that vLLM would take on another card."""
    if MAJOR not in CARDS.get(backend, [MAJOR]):
        pytest.skip(f"this card has no {backend}")
    if backend.startswith("FLASH_ATTN"):
        version = int(backend[-1])
        return {"attention_config": {"backend": "FLASH_ATTN", "flash_attn_version": version}}
    if backend == "FLASHINFER":  # with the kernels that an A100 takes, whose queries have 16 bits
        return {"attention_config": {"backend": backend, "disable_flashinfer_q_quantization": True}}
    return {"attention_config": {"backend": backend}}
