"""How a tree travels from the scorer, through vLLM's request, to the scheduler and the ranks."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from vllm import SamplingParams

from tokentree import TokenTree, TreeQuery
from tokentree.tree import Ints

_KEY = "treeserve_tree"


@dataclass(frozen=True, eq=False)
class TreePayload:
    """The tree that ends a prompt, and which token to read at which of its rows."""

    tree: TokenTree
    read_rows: Ints
    read_tokens: Ints


def tree_params(query: TreeQuery) -> SamplingParams:
    """Parameters for a prompt made of a context and then `query.tree.tokens`."""
    tree = query.tree
    read_rows = np.repeat(query.fork_rows, query.fork_widths)
    size = np.array([len(tree)])
    parts = [size, tree.tokens, tree.depths, tree.subtree_ends, read_rows, query.choices]
    return SamplingParams(
        max_tokens=1,
        temperature=0,
        detokenize=False,
        skip_clone=True,
        extra_args={_KEY: np.concatenate(parts, dtype=np.int32).tobytes()},
    )


def find_payload(params: SamplingParams | None) -> TreePayload | None:
    data = params.extra_args.get(_KEY) if params and params.extra_args else None
    # JSON has no bytes, so nothing that a client puts in `extra_args` passes for a tree.
    return _decode(data) if isinstance(data, bytes) else None


@lru_cache(maxsize=64)
def _decode(data: bytes) -> TreePayload:
    numbers = np.frombuffer(data, np.int32)
    tree_end = 1 + 3 * numbers[0]
    tree = TokenTree(*numbers[1:tree_end].reshape(3, -1))
    return TreePayload(tree, *numbers[tree_end:].reshape(2, -1))
