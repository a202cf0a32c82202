"""Whether two answers came from one model. Its `Weights` say which it is, here as in a profile."""

from collections.abc import Mapping

from treeserve_client.wire.errors import DecisionError, NotFoundError, quote
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import DecisionResponse, Role, TaskDescription


def check_name(name: str | None, reply: DecisionResponse | TaskDescription) -> None:
    """A server without adapters ignores a request's `model`, for the sake of other SDKs."""
    if name and "target" in reply.weights and reply.model != name:
        raise NotFoundError(
            f"the model {quote(name)} does not exist; {quote(reply.model)} would answer"
        )


def describe_change(before: Mapping[Role, Weights], now: Mapping[Role, Weights]) -> str | None:
    """A role that only one of them has is no change, as a cascade may not need each model."""
    changes = [
        f"the {role}'s {key} was {quote(value, 80)}, and is {quote(getattr(now[role], key), 80)}"
        for role, weights in before.items()
        if role in now
        for key, value in weights
        if value != getattr(now[role], key)
    ]
    return changes[0] if changes else None


def pin_weights(pinned: dict[Role, Weights], found: Mapping[Role, Weights]) -> None:
    """Adds a response's weights to those of its run. Raises `DecisionError` if they differ."""
    if change := describe_change(pinned, found):
        raise DecisionError(f"the model was replaced during the run: {change}")
    pinned.update(found)
