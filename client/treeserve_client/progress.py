"""Progress, as a bar or to a caller's function."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import TypeAlias

Progress: TypeAlias = bool | Callable[[int, int | None], object]
"""A function is given how many contexts are answered, and how many there are, if that is known."""


@contextmanager
def report_progress(progress: Progress, texts: object) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each further number of answers."""
    total = len(texts) if isinstance(texts, Sized) else None
    if progress is True:
        # Imported late, as in a notebook it loads the widgets.
        from tqdm.auto import tqdm

        with tqdm(total=total, unit="context") as bar:
            yield bar.update
        return
    num_done = 0

    def advance(count: int) -> None:
        nonlocal num_done
        num_done += count
        if progress:
            progress(num_done, total)

    yield advance
