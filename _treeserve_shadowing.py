"""Explains a package of the user's that has the name of one of ours.

It stands outside our packages, since any of them may be the one that is hidden.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path


def check_not_shadowed(*packages: str, search_first: Sequence[str] = ()) -> None:
    """Raises `ImportError` if Python would find somebody else's package before ours."""
    for package in packages:
        spec = PathFinder.find_spec(package, [*search_first, *sys.path])
        if not (spec and spec.origin):
            continue
        found = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        if not found.with_name(Path(__file__).name).exists():
            raise ImportError(
                f"{found} hides treeserve's own package {package!r}. Rename it, move it inside"
                " another package, or run from a folder that does not hold it.",
                name=package,
                path=str(found),
            )
