"""What commands say on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_transcripts: list[list[str]] = []


def warn(message: str) -> None:
    line = " ".join(message.splitlines()).encode(errors="backslashreplace").decode()
    print(f"treeserve: {line}", file=sys.stderr)
    for transcript in _transcripts:
        transcript.append(line)


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """For a report, which is read by people who never saw the terminal."""
    _transcripts.append([])
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


def fail(message: str, status: int = 2) -> NoReturn:
    warn(message)
    sys.exit(status)


@contextmanager
def show_progress(is_wanted: bool = True) -> Iterator[Progress]:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, disable=not is_wanted, redirect_stdout=False) as bar:
        try:
            yield bar
        except BaseException:
            # A failure leaves only the line that explains it.
            bar.live.transient = bar.disable = True
            bar.live.stop()
            raise
