"""Whether a row is like those that its profile was made with. No guarantee covers any other."""

from collections.abc import Mapping

from treeserve_client.wire.profile import Familiarity


def is_unfamiliar(
    floors: Familiarity | None, label_masses: Mapping[str, float | None], similarity: float | None
) -> bool:
    """`label_masses` are by field."""
    if floors is None:
        return False
    pairs = [(label_masses.get(name), floor) for name, floor in floors.label_masses.items()]
    pairs += [] if floors.similarity is None else [(similarity, floors.similarity)]
    return any(own is not None and own < floor for own, floor in pairs)
