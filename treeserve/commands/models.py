"""The options that say which models answer, and where."""

from dataclasses import dataclass
from typing import Annotated

import typer

from treeserve.backend import DEFAULT_MODEL, Backend
from treeserve.commands import options
from treeserve.commands.engine_args import parse_engine_args
from treeserve.remote import RemoteModels
from treeserve_client.wire.profile import Profile

NO_EMBEDDER = "none"


@dataclass(frozen=True)
class ModelFlags:
    url: options.Url = None
    model: Annotated[
        str | None, typer.Option(help="To run here. By default, SmolLM2-1.7B-Instruct.")
    ] = None
    adapter: Annotated[
        str | None,
        typer.Option(
            help="A LoRA adapter: the server's name for it, or else its folder or Hub name."
        ),
    ] = None
    engine_args: options.EngineArgs = None
    device: options.DeviceName = None
    embedder: options.EmbedderName = None

    def choose_backend(self, profile: Profile | None = None) -> Backend:
        return self._connect(self.url) if self.url else self._run_here(profile)

    def _connect(self, url: str) -> Backend:
        if self.model or self.engine_args or self.device:
            raise typer.BadParameter(
                "a server has its own model; leave out --model, --engine-args and --device"
            )
        if self.embedder not in (None, NO_EMBEDDER):
            raise typer.BadParameter("a server has its own embedder; leave out --embedder")
        try:
            return RemoteModels(url, adapter=self.adapter)
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--url") from None

    def _run_here(self, profile: Profile | None) -> Backend:
        from treeserve.local.models import LocalModels, LocalTarget, choose_embedder

        args = parse_engine_args(self.engine_args)
        target = LocalTarget(self.model or DEFAULT_MODEL, args, self.device, adapter=self.adapter)
        if self.embedder == NO_EMBEDDER:
            return LocalModels(target)
        return LocalModels(target, choose_embedder(self.embedder, profile))
