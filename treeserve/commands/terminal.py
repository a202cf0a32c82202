"""What commands say on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tokentree.log import as_one_line, logger

_PREFIX = "treeserve: "


@contextmanager
def showing_warnings() -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{_PREFIX}%(message)s"))
    logger.addHandler(handler)
    # A library that sets up the root logger would repeat each line.
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def fail(message: str, status: int = 2) -> NoReturn:
    print(_PREFIX + as_one_line(message), file=sys.stderr)
    sys.exit(status)


def fail_if_rows_failed(num_failed: int, num_rows: int) -> None:
    if num_failed:
        fail(f"{num_failed:,} of {num_rows:,} rows failed, and are left out", 1)
