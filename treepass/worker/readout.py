from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from treepass.messages.payload import Choices, Reads
from treepass.worker.batch import TreeChunk, TreeRequest
from treepass.worker.sampling import process_logits, sample_rows, steer_by_rejection

LogitsFunction: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

# Bounds the [rows, vocabulary] buffers, which vLLM's memory profile does not see.
_MAX_LOGIT_ROWS = 256
_MAX_SAMPLED_ROWS = 64


def read_chunks(
    chunks: list[TreeChunk], hidden_states: torch.Tensor, compute_logits: LogitsFunction
) -> None:
    """Fill in each request's results for the rows that this step computed."""
    scored = []
    for chunk in chunks:
        if isinstance(wanted := chunk.request.wanted, Reads) and len(wanted.rows):
            scored.append((chunk, wanted))
        elif isinstance(wanted, Choices):
            _choose(chunk, wanted, hidden_states, compute_logits)
    if scored:
        _score(scored, hidden_states, compute_logits)


def join_results(request: TreeRequest) -> torch.Tensor | None:
    """As one row of float32, which is what the channel to the frontend takes."""
    if request.states is None:
        return request.results
    states = request.states.flatten()
    return states if request.results is None else torch.cat([request.results, states])


def _score(
    chunks: list[tuple[TreeChunk, Reads]],
    hidden_states: torch.Tensor,
    compute_logits: LogitsFunction,
) -> None:
    reads, selections = [], []
    for chunk, (rows, tokens, *_) in chunks:
        selected = np.flatnonzero((chunk.start <= rows) & (rows < chunk.stop))
        selections.append(selected)
        reads.append((rows[selected] + chunk.batch_row - chunk.start, tokens[selected]))
    logprobs = _read(hidden_states, compute_logits, np.concatenate(reads, axis=1))

    parts = logprobs.split([len(selected) for selected in selections])
    for (chunk, wanted), selected, part in zip(chunks, selections, parts, strict=True):
        request = chunk.request
        if chunk.is_whole:
            request.results = part
            continue
        if request.results is None:
            request.results = part.new_full(wanted.rows.shape, torch.nan)
        request.results[async_tensor_h2d(selected, part.device, torch.int64)] = part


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


def _choose(
    chunk: TreeChunk, choices: Choices, hidden_states: torch.Tensor, compute_logits: LogitsFunction
) -> None:
    request, (sampling, distribution) = chunk.request, choices
    if request.results is None:
        # They leave by a channel for float32, which holds any token id exactly.
        request.results = hidden_states.new_empty(len(request.tree), dtype=torch.float32)
    states = hidden_states[chunk.batch_row :]
    for start in range(chunk.start, chunk.stop, _MAX_SAMPLED_ROWS):
        stop = min(start + _MAX_SAMPLED_ROWS, chunk.stop)
        piece = slice(start - chunk.start, stop - chunk.start)
        logits = process_logits(compute_logits(states[piece]), sampling)
        positions = chunk.positions[piece]
        drafted = request.tree.tokens[start + 1 : stop + 1]
        if distribution and sampling.temperature and (n := len(drafted)):
            logits[:n] = steer_by_rejection(
                logits[:n], drafted, distribution[start:stop], sampling.seed, positions[:n].tolist()
            )
        request.results[start:stop] = sample_rows(logits, sampling, positions)
