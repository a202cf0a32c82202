"""PyTorch and NumPy versions of the Triton kernels that sample and score tokens.

Each takes its kernel's arguments, and is tested against that kernel in Triton's interpreter.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample as interpreted_gumbel_sample

from speculative.noise import gumbel_noise


def _bits(words: Tensor, count: int) -> Tensor:
    """Unpack a mask of 32-bit words, lowest bit first."""
    bits = np.unpackbits(words.numpy().view(np.uint8), count=count, bitorder="little")
    return torch.from_numpy(bits.view(np.bool_))


def gumbel_sample(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    **options: Any,
) -> Tensor:
    if is_drafting or any(value is not None and value is not False for value in options.values()):
        return interpreted_gumbel_sample(
            logits, slots, temperature, seed, pos, apply_temperature, is_drafting, **options
        )
    sampled = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0 and temperature[slot] != 0:
            scaled = logits[row].float() / (temperature[slot] if apply_temperature else 1)
            noise = gumbel_noise(int(seed[slot]), int(pos[row]), np.arange(len(scaled)))
            sampled[row] = (scaled + torch.from_numpy(noise)).argmax()
    return sampled


def temperature(
    logits: Tensor, _stride: int, slots: Tensor, temperatures: Tensor, *_: object, **__: object
) -> None:
    divisors = temperatures[slots, None]
    logits /= divisors.where(divisors != 0, 1)


def min_p(
    logits: Tensor, _stride: int, slots: Tensor, min_ps: Tensor, *_: object, **__: object
) -> None:
    thresholds = logits.amax(-1, keepdim=True) + min_ps[slots, None].log()
    logits.masked_fill_(logits < thresholds, -torch.inf)


def penalties(
    logits: Tensor,
    _stride: int,
    slots: Tensor,
    input_ids: Tensor,
    draft_depths: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    prompt_masks: Tensor,
    _prompt_masks_stride: int,
    output_counts: Tensor,
    _output_counts_stride: int,
    vocab_size: int,
    **_: object,
) -> None:
    for row, (slot, depth) in enumerate(zip(slots.tolist(), draft_depths.tolist(), strict=True)):
        drafts = input_ids[row - depth + 1 : row + 1]
        counts = output_counts[slot, :vocab_size] + drafts.bincount(minlength=vocab_size)
        is_seen = _bits(prompt_masks[slot], vocab_size) | (counts > 0)
        scale = torch.where(is_seen, repetition[slot], 1.0)
        logits[row] *= torch.where(logits[row] > 0, 1 / scale, scale)
        logits[row] -= frequency[slot] * counts
        logits[row] -= presence[slot] * (counts > 0)


def grammar_bitmask(
    logits: Tensor,
    _stride: int,
    targets: Tensor,
    logit_starts: Tensor,
    bitmasks: Tensor,
    _bitmasks_stride: int,
    vocab_size: int,
    *,
    MASK_STRIDE: int,
    **_: object,
) -> None:
    starts = logit_starts.tolist()
    for target, bitmask in zip(targets.tolist(), bitmasks, strict=True):
        request, depth = divmod(target, MASK_STRIDE)
        if (row := starts[request] + depth) < starts[request + 1]:
            logits[row].masked_fill_(~_bits(bitmask, vocab_size), -torch.inf)


def token_logprobs(
    output: Tensor, logits: Tensor, _stride: int, token_ids: Tensor, *_: object, **__: object
) -> None:
    torch.gather(logits.log_softmax(-1, dtype=torch.float32), -1, token_ids, out=output)


def ranks(
    output: Tensor, logits: Tensor, _stride: int, token_ids: Tensor, *_: object, **__: object
) -> None:
    output[:] = (logits >= logits.gather(-1, token_ids[:, None].long())).sum(-1)


def fill_logprob_token_ids(
    output: Tensor,
    _output_stride: int,
    is_valid: Tensor,
    _is_valid_stride: int,
    sampled: Tensor,
    top_tokens: Tensor,
    _top_tokens_stride: int,
    slots: Tensor,
    num_chosen: Tensor,
    chosen_tokens: Tensor,
    *_: object,
    NUM_TOPK: int,
    **__: object,
) -> None:
    output[:, 0] = sampled
    for row, slot in enumerate(slots.tolist()):
        count = int(num_chosen[slot])
        tokens = chosen_tokens[slot, :count] if count else top_tokens[row : row + 1, :NUM_TOPK]
        output[row, 1 : 1 + tokens.numel()] = tokens.flatten()
        is_valid[row, : 1 + tokens.numel()] = True
