import atexit
import multiprocessing.util  # noqa: F401  (its exit hook must be registered before ours)
import os
from collections.abc import Mapping
from typing import Any, get_args

from treeserve.environment import Device
from treeserve_client.client import Client
from treeserve_client.wire.errors import quote


class LocalClient(Client):
    """A `Client` whose models run in this process. Each starts when it is first needed.

    `model`, `adapter` and `embedder` are each a name on the Hugging Face Hub, or a folder.
    Without a `model`, it runs the default one, or the default that a profile was made with.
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
        from treeserve.local.default_model import DEFAULT_MODEL, SMALL_MODEL, choose_model
        from treeserve.local.models import LocalModels
        from treeserve.local.target import LocalTarget
        from treeserve.local.targets import Targets

        if device not in (None, *get_args(Device)):
            raise ValueError(f"device must be 'cpu' or 'gpu', but is {quote(device)}")
        # An adapter fits one model, and one that names none was made for the small one.
        name = os.fspath(model or (SMALL_MODEL if adapter else choose_model(device)))
        if "://" in name:
            raise ValueError(f"the model {quote(name)} is a URL; to call a server, use Client")
        others = () if model or adapter else {DEFAULT_MODEL, SMALL_MODEL} - {name}
        settings = {**(engine_args or {})}, device, _spell(adapter)
        self._targets = Targets([LocalTarget(own, *settings) for own in (name, *others)])
        self._open(LocalModels(self._targets, _spell(embedder)))
        # Later hooks run first. The others would kill the engine while it is still listened to.
        atexit.register(self._thread.close)

    def start(self) -> None:
        """Loads the model now, so that the first call is quick."""
        self.call(self._start)

    async def _start(self) -> None:
        async with self._targets.use(None) as target:
            await target.get_model()


def _spell(name: str | os.PathLike[str] | None) -> str | None:
    return os.fspath(name) if name else None
