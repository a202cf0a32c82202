"""Progress, as a bar or to a caller's function."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Progress: TypeAlias = bool | Callable[[int, int | None], object] | None
"""A function is given how many contexts are answered, and how many there are, if that is known.

None gives a bar in a terminal or a notebook, once the work has taken a moment.
"""

_QUIET_S = 2


@contextmanager
def report_progress(
    progress: Progress, total: int | None, title: str | None = None, num_done: int = 0
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each further number of answers."""
    is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if progress is True or (progress is None and is_watched):
        # Imported late, as in a notebook it loads the widgets.
        from tqdm.auto import tqdm

        delay = 0 if progress else _QUIET_S
        with tqdm(desc=title, total=total, initial=num_done, unit="context", delay=delay) as bar:
            yield bar.update
        return

    def advance(count: int) -> None:
        nonlocal num_done
        num_done += count
        if progress:
            progress(num_done, total)

    yield advance
