"""Tokenises off the event loop, a slice at a time, so that requests take turns."""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from more_itertools import constrained_batches

from decision.prompt.tokenize import Prompt, TokenizedContext
from tokentree.threads import run_in_thread
from treeserve_client.wire.contexts import measure
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest

# Takes some tens of milliseconds.
_SLICE_CHARACTERS = 2**16
# Takes about as long as the way to a thread and back.
_INLINE_CHARACTERS = 2**10
# A context's question is tokenised with it.
_CHARACTERS_PER_QUESTION = 128
# Few, as each takes the interpreter's lock from the event loop. Requests of less than a slice use
# the loop's own threads, and so never wait behind these.
_BULK_THREADS = ThreadPoolExecutor(2, "tokenize")


async def tokenize_contexts(
    request: DecisionRequest, prompt: Prompt, max_tokens: int
) -> AsyncIterator[tuple[int, TokenizedContext | InvalidRequestError]]:
    """Each context's index, with its tokens or the reason why it has none."""
    contexts = request.contexts
    sizes = [measure(context) + _CHARACTERS_PER_QUESTION for context in contexts]
    threads = _BULK_THREADS if sum(sizes) > _SLICE_CHARACTERS else None
    is_short = sum(sizes) <= _INLINE_CHARACTERS and all(isinstance(c, str) for c in contexts)
    first = 0
    for own in constrained_batches(sizes, _SLICE_CHARACTERS, get_len=int, strict=False):
        arguments = contexts[first : first + len(own)], max_tokens, request.truncate, first
        if is_short:
            outcomes = prompt.encode_contexts(*arguments)
        else:
            outcomes = await run_in_thread(prompt.encode_contexts, *arguments, threads=threads)
        for numbered in enumerate(outcomes, first):
            yield numbered
        first += len(own)
