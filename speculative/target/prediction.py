from collections.abc import Sequence

import numpy as np

from tokentree.tree import Ints

_LONGEST_MATCH = 16
# A shorter match may be chance, so it is tried without giving up the place reached.
_SURE_MATCH = 4


class Prediction:
    """A caller's guess at the whole output, which finds its place again after each edit."""

    def __init__(self, tokens: Sequence[int] | Ints) -> None:
        self._tokens = np.asarray(tokens, np.int32)
        self._place = 0

    def propose(self, output: Sequence[int], depth: int) -> list[int]:
        """What follows the longest match of the output's end. Of equals, the next one ahead."""
        ends, length = np.arange(1, len(self._tokens)), 0
        for token in reversed(output[-_LONGEST_MATCH:]):
            longer = ends[(ends > length) & (self._tokens[ends - length - 1] == token)]
            if not len(longer):
                break
            ends, length = longer, length + 1
        if not length:
            return []
        end = int(ends[np.argmin((ends - self._place - 1) % len(self._tokens))])
        if length >= _SURE_MATCH:
            self._place = end
        return list(self._tokens[end : end + depth].tolist())
