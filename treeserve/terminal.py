"""What commands say on standard error."""

import sys
from typing import NoReturn

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def warn(message: str) -> None:
    print(f"treeserve: {' '.join(message.splitlines())}", file=sys.stderr)


def fail(message: str, status: int = 2) -> NoReturn:
    warn(message)
    sys.exit(status)


def show_progress(is_wanted: bool = True) -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    return Progress(*columns, console=console, disable=not is_wanted, redirect_stdout=False)
