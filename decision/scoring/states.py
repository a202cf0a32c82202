"""Which of the model's hidden states a request needs, and where in its tree they are."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from decision.schema.field import Field, find_root
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import StateShape

States: TypeAlias = Mapping[tuple[str, int], np.ndarray]
"""One context's, by the id of a variable and a layer."""

# So many of a state's numbers take the room of one probability in a response.
_PACKED_PER_VALUE = 8


class Reading(NamedTuple):
    """What is read off the tree. By default, that is the scores alone."""

    needs_scores: bool = True
    head_layers: tuple[tuple[str, int], ...] = ()
    """Each variable that the profile has a head for, with its layer."""
    returned_layers: tuple[int, ...] = ()

    @classmethod
    def of(cls, request: Task, shape: StateShape | None) -> Self:
        """For the target. Raises `InvalidRequestError` unless it has those states."""
        corrections = request.fit.target.corrections if request.fit else {}
        heads = {id_: own for id_, own in corrections.items() if own.state}
        _check_layers("hidden_states", request.hidden_states, shape)
        _check_layers("calibration", [own.layer for own in heads.values()], shape)
        if shape and any(own.state_width != shape.width for own in heads.values()):
            raise InvalidRequestError("calibration: its heads do not fit the model's hidden states")
        # A thought runs every layer anyway, and leaves the context in the cache.
        runs_all = request.trace or request.reasoning_tokens or not heads
        return cls(
            bool(runs_all) or any(own.uses_scores for own in corrections.values()),
            tuple((id_, own.layer) for id_, own in heads.items()),
            tuple(sorted(set(request.hidden_states))),
        )

    def list_taps(self, fields: Sequence[Field]) -> dict[tuple[str, int], str]:
        """By variable and layer, the id of the question before whose answer the state is read.

        A dependent variable has an answer for each case, so it takes that of its outermost parent.
        Profiles rely on these places.
        """
        taps: dict[tuple[str, int], str] = {}
        head_layers = dict(self.head_layers)
        for field in fields if head_layers or self.returned_layers else ():
            for variable in field.variables:
                question = find_root(field) if field.cases else variable.id
                layers = filter(None, [*self.returned_layers, head_layers.get(variable.id)])
                taps |= {(variable.id, layer): question for layer in layers}
        return taps


def count_state_values(request: Task, num_taps: int, shape: StateShape | None) -> int:
    """The room that one context's states take in a response, in probabilities."""
    return num_taps * shape.width // _PACKED_PER_VALUE if request.hidden_states and shape else 0


def _check_layers(key: str, layers: Sequence[int], shape: StateShape | None) -> None:
    if not layers:
        return
    if shape is None:
        raise InvalidRequestError(
            f"{key}: needs the model's hidden states, and this server's scorer cannot read them"
        )
    if max(layers) > shape.num_layers:
        raise InvalidRequestError(
            f"{key}: needs layer {max(layers):,}, and the model has {shape.num_layers:,}"
        )
