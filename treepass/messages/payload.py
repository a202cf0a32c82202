"""What travels inside vLLM's request, from a replica to the scheduler and the ranks."""

import hashlib
import pickle
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from vllm import SamplingParams

from speculative.protocol import Distribution, Sampling
from speculative.target.sequence import Speculation
from tokentree.query import TreeQuery
from tokentree.tree import Ints, TokenTree

_SCORING, _CHOOSING, _SPECULATION = "treeserve_tree", "treeserve_choose", "treeserve_speculation"
_BRANCH, _PREFIX, _BULK = "treeserve_branch", "treeserve_prefix", "treeserve_bulk"
_LAYERS = "treeserve_layers"


class Reads(NamedTuple):
    """The log-probability of each token at its row, and then each tapped row's hidden state."""

    rows: Ints
    tokens: Ints
    tap_rows: Ints
    tap_layers: Ints


class Choices(NamedTuple):
    """The token that the model samples at every row."""

    sampling: Sampling
    distribution: Distribution | None


Wanted: TypeAlias = Reads | Choices


class TreePayload(NamedTuple):
    """The tree that ends a prompt, and what is wanted of it."""

    tree: TokenTree
    wanted: Wanted


_packed_queries = WeakKeyDictionary[TreeQuery, bytes]()
_speculations = WeakValueDictionary[bytes, Speculation]()
# A schema's contexts then share one tree, by which the layers keep their plans.
_load_shared = lru_cache(maxsize=64)(pickle.loads)


def tree_params(
    query: TreeQuery, prefix_len: int = 0, num_layers: int | None = None
) -> SamplingParams:
    """Parameters for a prompt made of a context and then `query.tree.tokens`.

    With `num_layers`, the model may skip its later ones.
    """
    if (packed := _packed_queries.get(query)) is None:
        rows = np.repeat(query.fork_rows, query.fork_widths)
        tap_layers = np.array([tap.layer for tap in query.taps], np.int32)
        reads = Reads(rows, query.choices, query.tap_rows, tap_layers)
        _packed_queries[query] = packed = pickle.dumps(TreePayload(query.tree, reads))
    shallow = {_LAYERS: num_layers.to_bytes(4)} if num_layers else {}
    return _prefill_params({_SCORING: packed, _PREFIX: prefix_len.to_bytes(4), **shallow})


def choice_params(tree: TokenTree, choices: Choices) -> SamplingParams:
    return _prefill_params({_CHOOSING: pickle.dumps(TreePayload(tree, choices))})


def branch_args(context_len: int) -> dict[str, Any]:
    """For a prompt whose rest, after this many tokens, no other request is to share."""
    return {_BRANCH: context_len.to_bytes(4)}


def speculation_args(speculation: Speculation) -> dict[str, Any]:
    return {_SPECULATION: pickle.dumps(speculation)}


def mark_as_bulk(params: SamplingParams) -> None:
    params.extra_args = (params.extra_args or {}) | {_BULK: b"1"}


def is_decision(params: SamplingParams | None) -> bool:
    return bool(_find(params, _SCORING))


def is_bulk(params: SamplingParams | None) -> bool:
    return bool(_find(params, _BULK))


def find_branch_start(params: SamplingParams | None) -> int | None:
    return int.from_bytes(data) if (data := _find(params, _BRANCH)) else None


def find_prefix_len(params: SamplingParams | None) -> int:
    """How many of the prompt's tokens other contexts' prompts also begin with."""
    return int.from_bytes(_find(params, _PREFIX) or b"")


def find_num_layers(params: SamplingParams | None) -> int | None:
    """None if the request needs them all."""
    return int.from_bytes(data) if (data := _find(params, _LAYERS)) else None


def find_payload(params: SamplingParams | None) -> TreePayload | None:
    if data := _find(params, _SCORING):
        return cast(TreePayload, _load_shared(data))
    return pickle.loads(data) if (data := _find(params, _CHOOSING)) else None


def take_speculation(params: SamplingParams) -> Speculation | None:
    """Removes it from `params`, which go on to the ranks. A request's sequences share one copy."""
    if not (params.extra_args and (data := _find(params, _SPECULATION))):
        return None
    del params.extra_args[_SPECULATION]
    digest = hashlib.sha256(data).digest()
    return _speculations.get(digest) or _speculations.setdefault(digest, pickle.loads(data))


def _prefill_params(extra_args: dict[str, Any]) -> SamplingParams:
    return SamplingParams(
        max_tokens=1, temperature=0, detokenize=False, skip_clone=True, extra_args=extra_args
    )


def _find(params: SamplingParams | None, key: str) -> bytes | None:
    data = params.extra_args.get(key) if params and params.extra_args else None
    # JSON has no bytes, so nothing that came from a client passes for ours.
    return data if isinstance(data, bytes) else None
