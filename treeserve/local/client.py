import atexit
import multiprocessing.util  # noqa: F401  (its exit hook must be registered before ours)
import os
from collections.abc import Mapping
from typing import Any, get_args

from treeserve.environment import Device
from treeserve.local import DEFAULT_MODEL
from treeserve_client.client import Client
from treeserve_client.wire.errors import quote


class LocalClient(Client):
    """A `Client` whose models run in this process. Each starts when it is first needed.

    `model`, `adapter` and `embedder` are each a name on the Hugging Face Hub, or a folder.
    `engine_args` are vLLM's. Without a `device`, the model runs on a GPU if there is one.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        adapter: str | os.PathLike[str] | None = None,
        engine_args: Mapping[str, Any] | None = None,
        device: Device | None = None,
        embedder: str | os.PathLike[str] | None = None,
    ) -> None:
        # Imported late, so that a program which only calls a server never loads a tokenizer.
        from treeserve.local.models import LocalModels
        from treeserve.local.target import LocalTarget

        if device not in (None, *get_args(Device)):
            raise ValueError(f"device must be 'cpu' or 'gpu', but is {quote(device)}")
        name = os.fspath(model or DEFAULT_MODEL)
        if "://" in name:
            raise ValueError(f"the model {quote(name)} is a URL; to call a server, use Client")
        self._target = LocalTarget(name, {**(engine_args or {})}, device, _spell(adapter))
        self._open(LocalModels(self._target, _spell(embedder)))
        # Later hooks run first. The others would kill the engine while it is still listened to.
        atexit.register(self._thread.close)

    def start(self) -> None:
        """Loads the model now, so that the first call is quick."""
        self.call(self._target.get_model)


def _spell(name: str | os.PathLike[str] | None) -> str | None:
    return os.fspath(name) if name else None
