"""Which cached keys each row of a step sees. Requests that share a prefix read it together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from more_itertools import ilen, longest_common_prefix

from treepass.worker.batch import TreeChunk

# Fetching a key takes as long as attending to it from this many rows.
_FETCH_ROWS = 40


@dataclass
class Batch:
    query_starts: list[int]
    seq_lens: list[int]
    block_table: torch.Tensor
    tree_chunks: Sequence[TreeChunk] = ()
    chunk_size: int | None = None


@dataclass(frozen=True)
class KeySpan:
    """Neighbouring queries, and the cached keys that they may see."""

    rows: slice
    blocks: list[int]
    distances: torch.Tensor
    """[queries, keys]: how far back each key lies."""
    mask: torch.Tensor
    """[queries, keys]: 0 where the query sees the key, and -inf elsewhere."""

    @cached_property
    def block_indices(self) -> torch.Tensor:
        return torch.tensor(self.blocks, dtype=torch.int32)


def find_spans(batch: Batch, block_size: int, window: int | None) -> list[KeySpan]:
    chunks = {chunk.batch_index: chunk for chunk in batch.tree_chunks}
    spans = []
    for index, seq_len in enumerate(batch.seq_lens):
        rows = slice(*batch.query_starts[index : index + 2])
        first_query = seq_len - (rows.stop - rows.start)
        indices = torch.arange(seq_len, dtype=torch.int32)
        positions, earliest = indices.clone(), first_query
        if chunk := chunks.get(index):
            tree, context_len = chunk.request.tree, chunk.request.context_len
            positions[context_len:] = torch.tensor(context_len + tree.depths[: chunk.stop])
            earliest = min(first_query, context_len)

        # Blocks that no query reaches may have been given to another request.
        reach = earliest % batch.chunk_size if batch.chunk_size else (window or seq_len) - 1
        first_block = max(earliest - reach, 0) // block_size
        queries, keys = (slice(first_query, None), None), slice(first_block * block_size, None)
        distances = positions[queries] - positions[keys]
        sees = (indices[queries] >= indices[keys]) & (distances < (window or seq_len))
        if batch.chunk_size:
            sees &= distances <= positions[queries] % batch.chunk_size
        if chunk:
            tree_mask = tree.mask(chunk.start, chunk.stop)
            sees[chunk.start - chunk.stop :, -chunk.stop :] &= torch.from_numpy(tree_mask)
        blocks = batch.block_table[index, first_block : -(-seq_len // block_size)].tolist()
        spans.append(KeySpan(rows, blocks, distances, torch.where(sees, 0.0, -torch.inf)))
    return [_join(group, block_size) for group in _group(spans)]


def _group(spans: list[KeySpan]) -> list[list[KeySpan]]:
    """A group fetches its shared keys once, but each of its rows also passes over the others'."""
    groups: list[list[KeySpan]] = []
    num_rows = num_blocks = 0
    for span in spans:
        shared = _count_shared(groups[-1][0], span) if groups else 0
        own = len(span.blocks) - shared
        wasted = num_rows * own + len(span.mask) * (num_blocks - shared)
        if wasted < _FETCH_ROWS * shared:
            groups[-1].append(span)
            num_rows, num_blocks = num_rows + len(span.mask), num_blocks + own
        else:
            groups.append([span])
            num_rows, num_blocks = len(span.mask), len(span.blocks)
    return groups


def _join(group: list[KeySpan], block_size: int) -> KeySpan:
    first, *others = group
    if not others:
        return first
    blocks, places = list(first.blocks), []
    for span in group:
        shared, num_earlier = _count_shared(first, span), len(blocks)
        blocks += span.blocks[shared:]
        places.append(torch.tensor([*range(shared), *range(num_earlier, len(blocks))]))
    rows = slice(first.rows.start, others[-1].rows.stop)
    mask = torch.full((rows.stop - rows.start, len(blocks) * block_size), -torch.inf)
    distances = torch.zeros_like(mask, dtype=torch.int32)
    for span, own in zip(group, places, strict=True):
        keys = (own[:, None] * block_size + torch.arange(block_size)).flatten()
        keys = keys[: span.mask.shape[1]]
        queries = slice(span.rows.start - rows.start, span.rows.stop - rows.start)
        mask[queries, keys], distances[queries, keys] = span.mask, span.distances
    return KeySpan(rows, blocks, distances, mask)


def _count_shared(one: KeySpan, other: KeySpan) -> int:
    return ilen(longest_common_prefix([one.blocks, other.blocks]))
