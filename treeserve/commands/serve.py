import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from _treeserve_shadowing import check_not_shadowed
from treeserve.commands import options
from treeserve.environment import keep_local

_PACKAGES = ("deployments", "treepass", "decision", "speculative", "tokentree")


def serve(
    config: Annotated[
        Path | None, typer.Argument(help="A Ray Serve config. By default, SmolLM3-3B if it fits.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Replaces the config's model, drafter, adapters and parsers.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="In place of the config's port.")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For Prometheus. By default, any free one.")
    ] = None,
    device: options.DeviceName = None,
    host: Annotated[
        str | None, typer.Option(help="In place of the config's host. 0.0.0.0 is every interface.")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve other hosts without an API key.")
    ] = False,
    engine_args: Annotated[
        dict[str, Any] | None, options.json_option("vLLM's, merged over the target's own.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Print all of Ray's and vLLM's logs.")
    ] = False,
) -> None:
    """Serve decisions and text from this machine until interrupted."""
    try:
        # Ray puts the current folder first on its workers' path.
        check_not_shadowed(*_PACKAGES, search_first=[str(Path.cwd())])
    except ImportError as error:
        _give_up(error)
    keep_local()
    # Ray reads the environment as it is imported.
    from deployments.config import ConfigError
    from treeserve.serve.config import load_config
    from treeserve.serve.server import StartError, run_server

    echo = partial(typer.echo, file=sys.stdout)  # the server redirects sys.stdout
    try:
        loaded = load_config(
            config,
            model=model,
            host=host,
            port=port,
            device=device,
            engine_args=engine_args,
            allow_anonymous=allow_anonymous,
        )
        run_server(
            loaded,
            metrics_port,
            on_ready=lambda url: echo(f"treeserve is ready at {url} (API docs: {url}/docs)"),
            needs_gpu=device == "gpu",
            verbose=verbose,
        )
    except (ConfigError, StartError) as error:
        _give_up(error)


def _give_up(error: Exception) -> NoReturn:
    typer.echo(f"treeserve cannot serve: {error}", err=True)
    raise typer.Exit(1) from None
