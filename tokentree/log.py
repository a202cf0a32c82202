"""Warnings go to the logger `treeserve`. A command shows them on standard error."""

import logging

logger = logging.getLogger("treeserve")


def warn(message: str) -> None:
    logger.warning(as_one_line(message))


def as_one_line(message: str) -> str:
    """It may quote users' text, with line breaks or half an emoji."""
    return " ".join(message.splitlines()).encode(errors="backslashreplace").decode()
