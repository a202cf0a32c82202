"""A caller's draft: whether it is safe to give an engine, and how much of it is accepted."""

from collections.abc import Mapping, Sequence

import numpy as np

from speculative.protocol import Distribution
from speculative.request import VerifyRequest
from tokentree.tree import count_shared
from treeserve_client.wire.errors import InvalidRequestError

MAX_LOGITS = 2**24


def validate_draft(
    request: VerifyRequest, logits: object, vocab_size: int, max_tokens: int
) -> Distribution | None:
    """`logits` is the request's `draft_logits`, with any reference resolved."""
    length = len(request.prompt_token_ids) + max(map(len, request.paths))
    if length > max_tokens:
        raise InvalidRequestError(
            f"the prompt and the longest path hold {length:,} tokens; the limit is {max_tokens:,}"
        )
    _check_ids("prompt_token_ids", request.prompt_token_ids, vocab_size)
    for index, path in enumerate(request.paths):
        _check_ids(f"paths[{index}]", path, vocab_size)
    return None if logits is None else _read_distribution(logits, request.paths[0], vocab_size)


def accept(paths: Sequence[Sequence[int]], chosen: Sequence[list[int]]) -> tuple[int, list[int]]:
    """The first path with the most accepted tokens, and those tokens with one of the target's.

    For each path, `chosen` has the target's token after the text, and after each of the path's.
    """
    num_accepted = list(map(count_shared, paths, chosen))
    best = num_accepted.index(max(num_accepted))
    return best, chosen[best][: num_accepted[best] + 1]


def _check_ids(name: str, token_ids: Sequence[int], vocab_size: int) -> None:
    for token in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token < vocab_size:
            raise InvalidRequestError(
                f"{name}: the token id {token} is not within 0 to {vocab_size - 1:,}"
            )


def _read_distribution(logits: object, path: list[int], vocab_size: int) -> Distribution | None:
    token_ids = None
    if isinstance(logits, Mapping):
        if logits.keys() != {"token_ids", "logits"}:
            raise InvalidRequestError("draft_logits: sparse rows need exactly token_ids and logits")
        token_ids = _read_rows("draft_logits.token_ids", logits["token_ids"], len(path), "iu")
        logits = logits["logits"]
    rows = _read_rows("draft_logits", logits, len(path), "fiu")
    if not path:
        return None
    width = vocab_size if token_ids is None else token_ids.shape[1]
    if rows.shape[1] != width:
        owner = "the vocabulary" if token_ids is None else "token_ids"
        raise InvalidRequestError(
            f"draft_logits: rows are {rows.shape[1]:,} wide, and {owner} {width:,}"
        )
    if token_ids is not None:
        _check_ids("draft_logits.token_ids", [token_ids.min(), token_ids.max()], vocab_size)
        token_ids = token_ids.astype(np.int32)

    peaks = rows.max(1, keepdims=True).astype(np.float64)
    if not np.isfinite(peaks).all():
        row = np.flatnonzero(~np.isfinite(peaks))[0]
        raise InvalidRequestError(f"draft_logits: row {row} has NaN or +inf, or no finite value")
    weights = np.exp(rows - peaks)
    probabilities = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    for row, token in enumerate(path):
        if not probabilities[row, token if token_ids is None else token_ids[row] == token].any():
            raise InvalidRequestError(
                f"draft_logits: row {row} gives its own token {token} no probability"
            )
    return Distribution(probabilities, token_ids)


def _read_rows(name: str, value: object, num_rows: int, kinds: str) -> np.ndarray:
    try:
        rows = np.asarray(value)
    except (ValueError, TypeError):
        raise InvalidRequestError(f"{name} must be rows of numbers, all of one width") from None
    if not num_rows and rows.ndim and not len(rows):
        return rows
    if rows.ndim != 2 or not rows.shape[1] or rows.dtype.kind not in kinds:
        numbers = "numbers" if "f" in kinds else "integers"
        raise InvalidRequestError(
            f"{name} must be rows of {numbers}, not {rows.dtype} of shape {rows.shape}"
        )
    if len(rows) != num_rows:
        raise InvalidRequestError(f"{name} has {len(rows):,} rows for {num_rows:,} draft tokens")
    if rows.size > MAX_LOGITS:
        raise InvalidRequestError(f"{name} has {rows.size:,} values; the limit is {MAX_LOGITS:,}")
    return rows
