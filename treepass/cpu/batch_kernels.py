"""NumPy versions of the Triton kernels that lay out each step's batch.

Each takes its kernel's arguments, and is tested against that kernel in Triton's interpreter.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor


def _requests(idx_mapping: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's slot in the runner's state, and where its rows start and end."""
    bounds = starts.tolist()
    return zip(idx_mapping.tolist(), bounds, bounds[1:], strict=False)


def _table_row(address: int, stride: int, row: int) -> np.ndarray:
    """A row of a block table, which kernels receive only as an address."""
    return np.ctypeslib.as_array((ctypes.c_int32 * stride).from_address(address + 4 * stride * row))


def apply_write(
    output: Tensor,
    output_stride: Any,
    rows: Tensor,
    starts: Tensor,
    contents: Tensor,
    content_ends: Tensor,
    groups: Tensor,
    *,
    MULTI_GROUP: bool,
    **_: object,
) -> None:
    pieces = np.split(contents.numpy(), content_ends.numpy())
    for i, (row, start) in enumerate(zip(rows.tolist(), starts.tolist(), strict=True)):
        if MULTI_GROUP:
            group = int(groups[i])
            target = _table_row(output.tolist()[group], int(output_stride[group]), row)
        else:
            target = output.numpy().reshape(-1)[row * output_stride :]
        target[start : start + len(pieces[i])] = pieces[i]


def gather_block_tables(
    idx_mapping: Tensor,
    sources: Tensor,
    targets: Tensor,
    strides: Tensor,
    num_blocks: Tensor,
    _num_blocks_stride: int,
    _num_reqs: int,
    num_computed_tokens: Tensor,
    window_reaches: Tensor,
    block_sizes: Tensor,
    *,
    MASK_SLIDING_WINDOW: bool,
    **_: object,
) -> None:
    """Without CUDA graphs, a batch has no padding to clear."""
    tables = zip(sources.tolist(), targets.tolist(), strides.tolist(), strict=True)
    for group, (source, target, stride) in enumerate(tables):
        reach, block_size = int(window_reaches[group]), int(block_sizes[group])
        for index, slot in enumerate(idx_mapping.tolist()):
            row, count = _table_row(target, stride, index), num_blocks.numpy()[group, slot]
            row[:count] = _table_row(source, stride, slot)[:count]
            if MASK_SLIDING_WINDOW and reach > 0:
                row[: min(max(int(num_computed_tokens[slot]) - reach, 0) // block_size, count)] = 0


def compute_slot_mappings(
    _max_num_tokens: int,
    idx_mapping: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    tables: Tensor,
    strides: Tensor,
    block_sizes: Tensor,
    is_enabled: Tensor,
    _is_sharded: Tensor,
    slot_mappings: Tensor,
    *_: object,
    CP_SIZE: int,
    PAD_ID: int,
    **__: object,
) -> None:
    if CP_SIZE != 1:
        raise NotImplementedError("context parallelism needs GPUs")
    slot_mappings.numpy().fill(PAD_ID)
    for group in np.flatnonzero(is_enabled.numpy()).tolist():
        table, stride, size = tables.tolist()[group], int(strides[group]), int(block_sizes[group])
        for slot, start, end in _requests(idx_mapping, query_starts):
            if slot >= 0:
                blocks, offsets = np.divmod(positions.numpy()[start:end], size)
                block_ids = _table_row(table, stride, slot)[blocks]
                slot_mappings.numpy()[group, start:end] = block_ids * size + offsets


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    _next_tokens_stride: int,
    num_lookahead: int,
    idx_mapping: Tensor,
    query_starts: Tensor,
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
    **_: object,
) -> None:
    for slot, start, end in _requests(idx_mapping, query_starts):
        done, prefill_len = num_computed_tokens.numpy()[slot], prefill_lens.numpy()[slot]
        if done < prefill_len:
            tokens, stop = all_token_ids.numpy()[slot], done + end - start
            input_ids.numpy()[start:end] = tokens[done:stop]
            ahead = tokens[stop:prefill_len][:num_lookahead]
            next_tokens.numpy()[:, slot] = 0
            next_tokens.numpy()[: len(ahead), slot] = ahead


def prepare_pos_seq_lens(
    positions: Tensor,
    seq_lens: Tensor,
    idx_mapping: Tensor,
    query_starts: Tensor,
    num_computed_tokens: Tensor,
    *_: object,
    **__: object,
) -> None:
    seq_lens.numpy().fill(0)
    for index, (slot, start, end) in enumerate(_requests(idx_mapping, query_starts)):
        done = num_computed_tokens.numpy()[slot]
        seq_lens.numpy()[index] = done + end - start
        positions.numpy()[start:end] = np.arange(done, done + end - start)


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    draft_tokens: Tensor,
    _draft_tokens_stride: int,
    logit_starts: Tensor,
    logits_indices: Tensor,
    *,
    NUM_NEW_SAMPLED_TOKENS: int,
    **_: object,
) -> None:
    for index, (slot, first, last) in enumerate(_requests(idx_mapping, logit_starts)):
        num_logits, end = last - first, query_starts.numpy()[index + 1]
        logits_indices.numpy()[first:last] = np.arange(end - num_logits, end)
        num_generated = seq_lens.numpy()[index] - prefill_lens.numpy()[slot]
        if num_generated > 0:
            if NUM_NEW_SAMPLED_TOKENS and num_generated >= num_logits:
                input_ids.numpy()[end - num_logits] = last_sampled.numpy().flat[slot]
            num_drafts = num_logits - NUM_NEW_SAMPLED_TOKENS
            input_ids.numpy()[end - num_drafts : end] = draft_tokens.numpy()[slot, :num_drafts]


def expand_idx_mapping(
    idx_mapping: Tensor, row_slots: Tensor, row_depths: Tensor, logit_starts: Tensor, **_: object
) -> None:
    for slot, first, last in _requests(idx_mapping, logit_starts):
        row_slots.numpy()[first:last] = slot
        row_depths.numpy()[first:last] = np.arange(last - first)


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    num_rejected: Tensor,
    seq_lens: Tensor,
    logit_starts: Tensor,
    idx_mapping: Tensor,
    prefill_lens: Tensor,
    *,
    IS_SINGLE_TOKEN: bool,
) -> None:
    num_reqs = len(idx_mapping)
    if IS_SINGLE_TOKEN:
        num_sampled[:num_reqs] = 1
    is_prefilled = seq_lens[:num_reqs] >= prefill_lens[idx_mapping]
    num_sampled[:num_reqs] *= is_prefilled
    num_rejected[:num_reqs] = (logit_starts.diff() - num_sampled)[:num_reqs] * is_prefilled


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled: Tensor,
    output_counts: Tensor | None,
    _output_counts_stride: int,
    sampled: Tensor,
    _sampled_stride: int,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_starts: Tensor | None,
    all_token_ids: Tensor,
    _all_token_ids_stride: int,
    total_lens: Tensor,
    draft_tokens: Tensor | None,
    draft_tokens_out: Tensor,
    *_: object,
    **__: object,
) -> None:
    advances = -num_rejected.numpy()
    if query_starts is not None:
        advances += np.diff(query_starts.numpy())[: len(advances)]
    for index, slot in enumerate(idx_mapping.tolist()):
        if slot < 0:
            continue
        if draft_tokens is not None:
            draft_tokens_out[slot] = draft_tokens[index]
        num_computed_tokens.numpy()[slot] += advances[index]
        tokens = sampled.numpy()[index, : num_sampled.numpy()[index]]
        if len(tokens):
            total_len = total_lens.numpy()[slot]
            all_token_ids.numpy()[slot, total_len : total_len + len(tokens)] = tokens
            total_lens.numpy()[slot] += len(tokens)
            last_sampled.numpy().flat[slot] = tokens[-1]
            if output_counts is not None:
                np.add.at(output_counts.numpy()[slot], tokens, 1)
