import atexit
import gc
import sys
from importlib import metadata
from typing import Annotated

import typer

from treeserve.commands.calibrate import calibrate
from treeserve.commands.decide import decide
from treeserve.commands.evaluate import evaluate
from treeserve.commands.serve import serve
from treeserve.commands.suggest import suggest
from treeserve.commands.terminal import fail, showing_warnings
from treeserve.files.table import FileError
from treeserve_client.wire.errors import DecisionError

app = typer.Typer(
    help="Typed decisions with probabilities, from one forward pass.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (decide, evaluate, calibrate, suggest, serve):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _take_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        typer.echo(f"treeserve {metadata.version('treeserve')}")
        raise typer.Exit


def main() -> None:
    """Every foreseen failure is one line."""
    atexit.register(gc.freeze)  # or exiting spends seconds on collecting what PyTorch imported
    try:
        with showing_warnings():
            sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except typer.TyperException as error:
        fail(error.format_message())
    except (FileError, DecisionError) as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
