"""The target's own token at each row of a draft. A draft is accepted while it equals them."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample import sampler

from speculative.noise import acceptance_draw
from speculative.protocol import Distribution, Sampling


def steer_by_rejection(
    logits: torch.Tensor,
    tokens: np.ndarray,
    distribution: Distribution,
    seed: int,
    positions: Sequence[int],
) -> torch.Tensor:
    """Logits that give each row's draft token if rejection sampling accepts it, and otherwise
    a token from what the target's distribution has over the draft's."""
    device = logits.device
    target = logits.softmax(-1, dtype=torch.float32)
    draft = async_tensor_h2d(distribution.probabilities.copy(), device)
    if distribution.token_ids is not None:
        token_ids = async_tensor_h2d(distribution.token_ids.astype(np.int64), device)
        draft = torch.zeros_like(target).scatter_add_(1, token_ids, draft)
    drafted = async_tensor_h2d(tokens.astype(np.int64)[:, None], device)
    draws = async_tensor_h2d([[acceptance_draw(seed, p)] for p in positions], device, torch.float32)

    excess = (target - draft).clamp_min_(0)
    is_accepted = draws * draft.gather(1, drafted) < target.gather(1, drafted)
    # With no excess the two are equal, and only rounding can have rejected.
    is_accepted |= ~excess.any(-1, keepdim=True)
    return excess.mul_(~is_accepted).scatter_add_(1, drafted, is_accepted.float()).log_()


def process_logits(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Temperature, top-k and top-p, as vLLM's sampler applies them."""
    if not sampling.temperature:
        return logits.float()
    logits = logits.float() / sampling.temperature
    num_rows, vocab_size = logits.shape
    has_k, has_p = 0 < sampling.top_k < vocab_size, sampling.top_p < 1
    top_k = logits.new_full((num_rows,), sampling.top_k, dtype=torch.int32) if has_k else None
    top_p = logits.new_full((num_rows,), sampling.top_p) if has_p else None
    return apply_top_k_top_p(logits, top_k, top_p)


def sample_rows(logits: torch.Tensor, sampling: Sampling, positions: np.ndarray) -> torch.Tensor:
    """From processed logits, with the noise that a generation would draw at these positions."""
    device = logits.device
    return sampler.gumbel_sample(  # type: ignore[attr-defined]
        logits,
        torch.zeros(len(logits), dtype=torch.int32, device=device),
        async_tensor_h2d([sampling.temperature], device, torch.float32),
        async_tensor_h2d([sampling.seed], device, torch.int64),
        async_tensor_h2d(positions, device, torch.int64),
        apply_temperature=False,
        is_drafting=False,
    )
