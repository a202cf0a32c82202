from pathlib import Path
from typing import Annotated, Unpack

import typer

from treeserve.calibration.options import DEFAULT_HELD_OUT, MAX_AGREEMENT, MIN_AGREEMENT
from treeserve.commands import options
from treeserve.commands.flags import with_flags
from treeserve.commands.models import ModelFlags, reserving_stdout
from treeserve.commands.rows import RowFlags
from treeserve.commands.schemas import locate_schema
from treeserve.commands.terminal import fail_if_rows_failed
from treeserve.local import NO_EMBEDDER
from treeserve_client.options import PromptOptions


@with_flags
def calibrate(
    schema: options.Schema,
    data: options.DataFiles,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The profile.")],
    *,
    rows: RowFlags,
    models: ModelFlags,
    held_out: options.HeldOut = DEFAULT_HELD_OUT,
    agreement: Annotated[
        float | None,
        typer.Option(
            min=MIN_AGREEMENT,
            max=MAX_AGREEMENT,
            help="Also set up a cascade that matches the target this often.",
        ),
    ] = None,
    confidence: Annotated[float, typer.Option(help="That the agreement is kept.")] = 0.95,
    hidden_states: Annotated[
        bool, typer.Option(help="Also learn from the model's hidden states.")
    ] = True,
    last_layer: Annotated[
        int | None, typer.Option(min=1, help="Let the profile need no later layer of the model.")
    ] = None,
    cache: options.UsesCache = True,
    **keys: Unpack[PromptOptions],
) -> None:
    """Make a profile that corrects the probabilities and, from labels, backs guarantees."""
    from treeserve.calibration.calibrating import make_profile
    from treeserve.calibration.study import Study

    keywords = {
        **rows.to_keywords(),
        **keys,
        "model": models.adapter,
        # One that is named must run.
        "embedder": models.embedder != NO_EMBEDDER if models.embedder else None,
        "held_out": held_out,
        "agreement": agreement,
        "confidence": confidence,
        "hidden_states": hidden_states,
        "last_layer": last_layer,
        "cache": cache,
    }
    with reserving_stdout(), models.open_client() as client:
        study = Study(client, options.read_schema(schema), data, keywords)
        inputs = locate_schema(schema), *study.dataset.sources.paths, keys["examples"]
        options.check_output(output, *inputs)
        profile, summary = make_profile(study)
    profile.save(output)
    typer.echo(summary.write())
    fail_if_rows_failed(len(study.failed), study.dataset.num_rows)
