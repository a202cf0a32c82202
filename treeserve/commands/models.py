"""The options that say which models answer, and where."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, BinaryIO

import typer

from treeserve.commands import options
from treeserve.local import NO_EMBEDDER
from treeserve.local.client import LocalClient
from treeserve_client.client import Client
from treeserve_client.wire.errors import NotFoundError, quote, quote_first


@dataclass(frozen=True)
class ModelFlags:
    url: options.Url = None
    model: Annotated[
        str | None, typer.Option(help="To run here. By default, SmolLM3-3B if it fits.")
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

    def open_client(self) -> Client:
        """A server is asked for its models at once. One that is to run here starts when needed."""
        if self.url:
            return self._connect(self.url)
        if "://" in (self.model or ""):
            raise typer.BadParameter("is a URL; give a server with --url", param_hint="--model")
        return LocalClient(
            self.model,
            adapter=self.adapter,
            engine_args=self.engine_args,
            device=self.device,
            embedder=self.embedder,
        )

    def _connect(self, url: str) -> Client:
        if self.model or self.engine_args or self.device:
            raise typer.BadParameter(
                "a server has its own model; leave out --model, --engine-args and --device"
            )
        if self.embedder not in (None, NO_EMBEDDER):
            raise typer.BadParameter("a server has its own embedder; leave out --embedder")
        try:
            client = Client(url)
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--url") from None
        _, *adapters = client.call(client.backend.list_models)
        if self.adapter and self.adapter not in adapters:
            known = quote_first(adapters) or "none"
            raise NotFoundError(
                f"no adapter is named {quote(self.adapter)}; the server has {known}"
            )
        return client


@contextmanager
def reserving_stdout() -> Iterator[BinaryIO]:
    """Gives standard output, to which nothing else can write meanwhile: an engine may print."""
    # So that a command that is terminated also stops its engine.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with os.fdopen(os.dup(1), "wb") as stdout:
        os.dup2(2, 1)
        try:
            yield stdout
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), 1)
