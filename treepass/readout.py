from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from treepass.batch import TreeChunk

LogitsFunction: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

# Bounds the [rows, vocabulary] buffers, which vLLM's memory profile does not see.
_MAX_LOGIT_ROWS = 256


def read_chunks(
    chunks: list[TreeChunk], hidden_states: torch.Tensor, compute_logits: LogitsFunction
) -> None:
    """Fill in each request's log-probabilities for the rows that this step computed."""
    reads, selections = [], []
    for chunk in chunks:
        rows, tokens = chunk.request.payload.read_rows, chunk.request.payload.read_tokens
        selected = np.flatnonzero((chunk.start <= rows) & (rows < chunk.stop))
        selections.append(selected)
        reads.append((rows[selected] + chunk.batch_row - chunk.start, tokens[selected]))
    logprobs = _read(hidden_states, compute_logits, np.concatenate(reads, axis=1))

    parts = logprobs.split([len(selected) for selected in selections])
    for chunk, selected, part in zip(chunks, selections, parts, strict=True):
        request = chunk.request
        if chunk.is_whole:
            request.logprobs = part
            continue
        if request.logprobs is None:
            request.logprobs = part.new_full(request.payload.read_rows.shape, torch.nan)
        request.logprobs[async_tensor_h2d(selected, part.device, torch.int64)] = part


def _read(
    hidden_states: torch.Tensor, compute_logits: LogitsFunction, reads: np.ndarray
) -> torch.Tensor:
    """The log-probability of each (row, token) column, with logits for those rows only."""
    device = hidden_states.device
    logprobs = torch.empty(reads.shape[1], dtype=torch.float32, device=device)
    rows, slots = np.unique(reads[0], return_inverse=True)
    read_states = hidden_states[async_tensor_h2d(rows, device, torch.int64)]
    for first in range(0, len(rows), _MAX_LOGIT_ROWS):
        logits = compute_logits(read_states[first : first + _MAX_LOGIT_ROWS])
        wanted = np.flatnonzero((first <= slots) & (slots < first + _MAX_LOGIT_ROWS))
        indices = np.stack([wanted, slots[wanted] - first, reads[1, wanted]])
        outputs, logit_rows, tokens = async_tensor_h2d(indices, device, torch.int64)
        logprobs[outputs] = logits.log_softmax(-1, dtype=torch.float32)[logit_rows, tokens]
    return logprobs
