"""Engines that share a card start one at a time.

vLLM sizes its cache by how far the card's free memory fell while it loaded. So it would be
charged for whatever another engine loaded meanwhile.
"""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray


@contextmanager
def taking_turns(shares_card: bool) -> Iterator[None]:
    with ExitStack() as files:
        if shares_card:
            cards = ray.get_runtime_context().get_accelerator_ids()["GPU"]
            # A replica whose ranks are actors does not know their cards, so it waits for all.
            locks = {"all": fcntl.LOCK_SH if cards else fcntl.LOCK_EX}
            for card, kind in (locks | dict.fromkeys(cards, fcntl.LOCK_EX)).items():
                fcntl.flock(files.enter_context(_find_lock_file(card).open("w")), kind)
        yield


def _find_lock_file(card: str) -> Path:
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), f"treeserve-gpu-{card}.lock")
