"""Tokenises off the event loop, a slice at a time, so that a cancelled request soon stops."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from decision.prompt.tokenize import Prompt, TokenizedContext
from treewire.contexts import measure
from treewire.errors import InvalidRequestError
from treewire.request import DecisionRequest

# Takes some tens of milliseconds.
_SLICE_CHARACTERS = 2**16
# A context's question is tokenised with it.
_CHARACTERS_PER_QUESTION = 128
# Few, as each takes the interpreter's lock from the event loop. Requests of less than a slice use
# the loop's own threads, and so never wait behind these.
_BULK_THREADS = ThreadPoolExecutor(2, "tokenize")


async def tokenize_contexts(
    request: DecisionRequest, prompt: Prompt, max_tokens: int
) -> AsyncIterator[tuple[int, TokenizedContext | InvalidRequestError]]:
    """Each context's index, with its tokens or the reason why it has none."""
    loop, contexts = asyncio.get_running_loop(), request.contexts
    sizes = [measure(context) + _CHARACTERS_PER_QUESTION for context in contexts]
    threads = _BULK_THREADS if sum(sizes) > _SLICE_CHARACTERS else None
    for first, stop in _cut(sizes):
        outcomes = await loop.run_in_executor(
            threads,
            prompt.encode_contexts,
            contexts[first:stop],
            max_tokens,
            request.truncate,
            first,
        )
        for numbered in enumerate(outcomes, first):
            yield numbered


def _cut(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    first = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= _SLICE_CHARACTERS or stop == len(sizes):
            yield first, stop
            first, total = stop, 0
