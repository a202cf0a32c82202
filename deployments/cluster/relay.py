"""Carries our own warnings from the replicas on one host to the command that started them.

Ray forwards all that its workers print or none of it, and no line says who wrote it.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

from treepass.config.environment import restoring_variables

_PATH_VARIABLE = "TREESERVE_WARNINGS_FILE"


@contextmanager
def collecting_warnings() -> Iterator[Callable[[], list[str]]]:
    """Start Ray inside this. It gives a function that returns the warnings since its last call."""
    with NamedTemporaryFile("r", encoding="utf-8", prefix="treeserve-") as file:
        # As a runtime environment, the hook would keep Ray from using its waiting workers.
        hook = {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.{send_warnings.__name__}"}
        with restoring_variables(**hook, **{_PATH_VARIABLE: file.name}):
            yield lambda: file.read().splitlines()


def send_warnings() -> None:
    """Ray calls this in each new worker."""
    logging.getLogger("treeserve").addHandler(_Sender(logging.WARNING))


class _Sender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """One line. Any traceback stays in the replica's own log."""
        from ray import serve  # only a replica gets here, and it has imported this

        try:
            role = serve.get_replica_context().deployment.lower()
            with Path(os.environ[_PATH_VARIABLE]).open("a", encoding="utf-8") as file:
                file.write(f"{role}: {' '.join(record.getMessage().split())}\n")
        except Exception:
            self.handleError(record)
