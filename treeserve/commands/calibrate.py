from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from treeserve_client.wire.errors import NoEmbedderError
from treeserve.calibration.dataset import Dataset
from treeserve.calibration.split import DEFAULT_HELD_OUT, Split
from treeserve.commands import options
from treeserve.commands.evaluate import DEFAULT_MAX_ERROR
from treeserve.commands.flags import with_flags
from treeserve.commands.models import NO_EMBEDDER, ModelFlags
from treeserve.commands.rows import RowFlags
from treeserve.commands.schemas import locate_schema
from treeserve.files.source import Sources, blaming
from treeserve.terminal import fail, warn
from treeserve_client.options import PromptOptions
from treeserve_client.replacing import replacing
from treeserve_client.wire.errors import DecisionError, UnavailableError

if TYPE_CHECKING:
    from treeserve.calibration.scores import Embedded
    from treeserve.calibration.study import Study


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
            min=0.01, max=0.9999, help="Also set up a cascade that matches the target this often."
        ),
    ] = None,
    confidence: Annotated[float, typer.Option(help="That the agreement is kept.")] = 0.95,
    cache: options.UsesCache = True,
    **keys: Unpack[PromptOptions],
) -> None:
    """Make a profile that corrects the probabilities and, from labels, backs guarantees."""
    from treeserve.calibration.cache import ScoreCache
    from treeserve.calibration.calibrator import Calibrator, CascadeGoal
    from treeserve.calibration.study import Study
    from treeserve.calibration.summary import print_summary

    wants_embedder = models.embedder != NO_EMBEDDER
    if agreement and not (models.url or wants_embedder):
        raise typer.BadParameter(
            "--agreement needs an embedder, or the --url of a drafter's server"
        )
    reading, wanted = rows.to_options(), {**keys, "confidence": confidence}
    request = options.read_request(schema, wanted, reading, models.adapter)
    sources = Sources(data, reading)
    options.check_output(output, locate_schema(schema), *sources.paths, keys["examples"])
    dataset, backend = options.open_dataset(sources, request), models.choose_backend()
    with blaming(dataset.name):
        Split.for_profile(dataset.rows, len(dataset.fields), held_out, agreement, confidence)

    study = Study(request, dataset, backend, ScoreCache.open_default(cache))
    with options.running(backend) as (runner, _):
        if models.url:
            runner.run(backend.start())
        embedded = draft = None
        if wants_embedder:
            is_needed = bool(models.embedder or (agreement and not models.url))
            embedded = runner.run(_embed(study, dataset, is_needed))
        if agreement and not embedded:
            draft = runner.run(study.score("draft", dataset.rows))
        target = runner.run(study.score("target", dataset.rows))
    if not target.rows:
        raise UnavailableError("the target answered none of the rows")

    goal = CascadeGoal(agreement, confidence, draft) if agreement else None
    calibrator = Calibrator(dataset.fields, study.setup, dataset.rows, target, embedded, goal)
    with blaming(dataset.name):
        split = calibrator.split(held_out)
        profile, trials = calibrator.calibrate(split, sources.digest())
    with replacing(output) as file:
        file.write(profile.model_dump_json().encode())

    if dataset.num_examples:
        typer.echo(f"Rows left out because they are examples: {dataset.num_examples:,}")
    print_summary(calibrator, split, profile, trials, DEFAULT_MAX_ERROR, confidence)
    if study.failed:
        fail(f"{len(study.failed):,} of {dataset.num_rows:,} rows failed, and are left out", 1)


async def _embed(study: "Study", dataset: Dataset, is_needed: bool) -> "Embedded | None":
    """A profile can do without the embedder, so only one that is needed may stop the command."""
    from treeserve.learning.corrections import check_room_for_heads
    from treeserve.learning.names import list_name_texts

    try:
        embedded = await study.embed(dataset.rows, list_name_texts(dataset.fields))
        check_room_for_heads(dataset.fields, embedded.width)
    except DecisionError as error:
        if is_needed:
            raise
        is_absent = isinstance(error, NoEmbedderError)
        advice = " An embedder usually makes a profile more accurate." if is_absent else ""
        warn(f"calibrating on the model's scores alone: {error.message}.{advice}")
        return None
    return embedded
