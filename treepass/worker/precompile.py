"""Compiles vLLM's top-p kernel beside the model. With a cold cache, each takes half a minute."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p


def start_compiling_sampler(vocab_size: int, device: torch.device) -> Future[None]:
    """Wait for it before sampling, or the kernel is compiled twice."""
    thread = ThreadPoolExecutor(1, "precompile")
    compiled = thread.submit(_filter_one_row, vocab_size, device)
    thread.shutdown(wait=False)
    return compiled


def _filter_one_row(vocab_size: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        logits = torch.zeros(1, vocab_size, dtype=torch.float32, device=device)
        apply_top_k_top_p(logits, None, logits.new_full([1], 0.5))
