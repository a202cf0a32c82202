"""Views of the cache through which vLLM copies blocks quickly."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor


def view_for_copying(caches: Iterable[Tensor]) -> list[Tensor]:
    """vLLM takes time for each view, and would copy a view whose axes are not in memory's order
    in thousands of pieces. Each view's first axis stays that of the blocks."""
    return [
        view.permute(0, *sorted(range(1, view.dim()), key=view.stride, reverse=True))
        for view in _stack_layers(caches)
    ]


def _stack_layers(caches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Layers that are alike and evenly spaced in one buffer become one view."""
    kinds: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for cache in caches:
        kind = cache.untyped_storage().data_ptr(), cache.dtype, cache.shape, cache.stride()
        kinds[kind][int(cache.storage_offset())] = cache
    for layers in kinds.values():
        offsets = sorted(layers)
        if len(gaps := set(np.diff(offsets).tolist())) == 1:
            first = layers[offsets[0]]
            yield first.as_strided((*first.shape, len(layers)), (*first.stride(), *gaps))
        else:
            yield from layers.values()
