from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Unpack

import typer

from decision.calibration.profile import Profile, Stage
from decision.schema.field import Field
from treeserve.commands import options
from treeserve.commands.evaluate import DEFAULT_MAX_ERROR
from treeserve.commands.flags import with_request_flags
from treeserve.files.source import Source, blaming
from treeserve.options import PromptOptions
from treeserve.terminal import fail


@with_request_flags
def calibrate(
    schema: options.SchemaFile,
    data: Annotated[
        Path, options.file_argument("DATA", "Any labels are in the column of their field's name.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The profile.")],
    column: options.Column = None,
    url: options.Url = None,
    model: options.ModelName = None,
    engine_args: options.EngineArgs = None,
    device: options.DeviceName = None,
    held_out: Annotated[
        float, typer.Option(min=0, max=0.9, help="The share of labelled rows kept for guarantees.")
    ] = 0.4,
    agreement: Annotated[
        float | None,
        typer.Option(
            min=0.01, max=0.9999, help="Also set up a cascade that matches the target this often."
        ),
    ] = None,
    confidence: Annotated[float, typer.Option(help="That the agreement is kept.")] = 0.95,
    encoding: options.Encoding = "utf-8",
    **keys: Unpack[PromptOptions],
) -> None:
    """Make a profile that corrects the probabilities and, from labels, backs guarantees."""
    from treeserve.calibration import figures, report
    from treeserve.calibration.calibrator import Calibrator, Split
    from treeserve.calibration.study import Study

    if agreement and not url:
        raise typer.BadParameter("--agreement needs the --url of a server that has a drafter")
    options.check_output(output, schema, data, keys["examples"])
    request = options.read_request(schema, {**keys, "confidence": confidence}, column, encoding)
    source = Source.open(data, column, encoding)
    backend = options.choose_backend(url, model, engine_args, device)
    study = Study(request, source, backend)
    with blaming(data):
        split = Split({n: study.labels[n] for n in study.rows}, len(study.fields), held_out)
        if agreement:
            split.divide_for_cascade(agreement, confidence)

    with options.running(backend) as (runner, _):
        runner.run(backend.start())
        draft = None
        if agreement:
            runner.run(study.wake_drafter())
            draft = runner.run(study.score("draft"))
        target = runner.run(study.score("target"))

    cascade, drafted_share = None, 0.0
    with blaming(data):
        calibrator = Calibrator(study.fields, target, study.labels, held_out)
        if draft and agreement:
            cascade, drafted_share = calibrator.calibrate_cascade(draft, agreement, confidence)
    profile = Profile(
        setup=study.setup, data_digest=source.digest(), target=calibrator.stage, cascade=cascade
    )
    output.write_text(profile.model_dump_json(), "utf-8")

    _print_methods(study.fields, profile.target)
    if study.num_examples:
        typer.echo(f"Rows left out because they are examples: {study.num_examples:,}")
    if cascade:
        typer.echo(f"In a cascade, the drafter answers about {drafted_share:.0%} of the rows.")
    if split.held_out:
        typer.echo("\nOn the held-out rows:")
        report.print_evaluation(figures.evaluate(calibrator.marks, DEFAULT_MAX_ERROR, confidence))
    if study.num_failed:
        fail(f"{study.num_failed:,} of {source.num_rows:,} rows failed, and are left out", 1)


def _print_methods(fields: Sequence[Field], stage: Stage) -> None:
    for field in fields:
        methods = sorted({stage.corrections[variable.id].method for variable in field.variables})
        how = f"fitted to its labels by {' or '.join(methods)}"
        if methods == ["label bias"]:
            how = "too few labels to fit, so corrected as if its values were equally common"
        typer.echo(f"{field.name!r}: {how}.")
