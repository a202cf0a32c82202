"""`calibrate`: runs the models on a study's rows, and fits a profile to what they give."""

from collections.abc import Sequence

from decision.calibration.compatibility import describe_setup
from decision.embedding import cut_for_embedder
from decision.schema.field import list_fixed
from treeserve.calibration.fit.calibrator import Calibrator, CascadeGoal
from treeserve.calibration.fit.corrections import MIN_FIT_ROWS, check_room_for_heads
from treeserve.calibration.fit.names import list_name_texts
from treeserve.calibration.fit.split import Split
from treeserve.calibration.report.summary import Summary
from treeserve.calibration.scoring.embedding import NO_IMAGES, embed_rows
from treeserve.calibration.scoring.layers import choose_layers
from treeserve.calibration.scoring.scores import Embedded, RawAnswer, Scored
from treeserve.calibration.study import Study
from treeserve.files.source import blaming
from treeserve.local.client import LocalClient
from treeserve_client.progress import report_progress
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import (
    DecisionError,
    InvalidRequestError,
    NoEmbedderError,
    UnavailableError,
)
from treeserve_client.wire.profile import Profile
from treeserve_client.wire.response import Role


def make_profile(study: Study) -> tuple[Profile, Summary]:
    dataset, settings, confidence = study.dataset, study.settings, study.task.confidence
    fields, held_out, agreement = dataset.fields, settings.held_out, settings.agreement
    # Only a server can have a drafter to answer first.
    must_embed = bool(agreement) and isinstance(study.client, LocalClient)
    if must_embed and settings.embedder is False:
        raise InvalidRequestError("an agreement needs an embedder, or a server with a drafter")
    if agreement and (study.task.chunk_tokens or any(field.pointer for field in fields)):
        raise InvalidRequestError(
            "an agreement is for a cascade, which takes no span, choices_from, shortlist or"
            " chunk_tokens"
        )
    with blaming(dataset.name):  # before any model starts
        Split.for_profile(dataset.rows, len(fields), held_out, agreement, confidence)

    embedded = None
    if settings.embedder is not False and list_fixed(fields):
        embedded = study.client.call(_try_to_embed, study, must_embed or bool(settings.embedder))
    draft = study.client.call(_score_with_draft, study) if agreement and not embedded else None
    layers = study.client.call(_choose_layers, study)
    target = study.client.call(_score, study, "target", layers)
    if not target.rows:
        raise UnavailableError("the target answered none of the rows")

    scorer = study.client.call(study.find_scorer, "target")
    setup = describe_setup(study.task.model_copy(update=scorer.provenance.settled), fields)
    goal = CascadeGoal(agreement, confidence, draft) if agreement else None
    calibrator = Calibrator(
        fields, setup, dataset.rows, target, embedded, goal, settings.last_layer
    )
    with blaming(dataset.name):
        scored = {n: dataset.rows[n] for n in target.rows}
        split = Split.for_profile(scored, len(fields), held_out, agreement, confidence)
        profile, trials = calibrator.calibrate(split, dataset.sources.digest())
    summary = Summary(
        calibrator, split, profile, trials, confidence, dataset.num_examples, scorer.state_shape
    )
    for warning in summary.list_unseen_values():
        study.warn(warning)
    return profile, summary


async def _try_to_embed(study: Study, is_needed: bool) -> Embedded | None:
    """A profile can do without the embedder, so only one that is needed may stop the work."""
    try:
        return await _embed(study)
    except DecisionError as error:
        if is_needed:
            raise
        is_absent = isinstance(error, NoEmbedderError)
        advice = " An embedder usually makes a profile more accurate." if is_absent else ""
        study.warn(f"calibrating on the model's scores alone: {error.message}.{advice}")
        return None


async def _embed(study: Study) -> Embedded:
    dataset = study.dataset
    if dataset.has_images:
        raise InvalidRequestError(NO_IMAGES)
    texts, problems = {}, {}
    for n, record in dataset.rows.items():
        try:
            if not isinstance(record.text, DecisionError):
                texts[n] = cut_for_embedder(str(record.text), study.task.truncate)
        except ContextError as problem:
            problems[n] = f"the text {problem}"
    names = list_name_texts(list_fixed(dataset.fields))
    embedded = await embed_rows(study.client.backend, texts, names, study.settings.progress)
    check_room_for_heads(dataset.fields, embedded.width)
    # Only now, as the target may read them if the embedder is not used.
    for n, cause in problems.items():
        study.leave_out(n, cause)
    return embedded


async def _choose_layers(study: Study) -> list[int]:
    """A profile can do without hidden states, unless it is to stop early."""
    dataset, last_layer = study.dataset, study.settings.last_layer
    labels = [record.labels.by_field for record in dataset.rows.values()]
    counts = [sum(field.name in own for own in labels) for field in list_fixed(dataset.fields)]
    if last_layer and not study.settings.hidden_states:
        raise InvalidRequestError("stopping at a layer needs the hidden states")
    if not last_layer and not (
        study.settings.hidden_states and max(counts, default=0) >= MIN_FIT_ROWS
    ):
        return []
    shape = (await study.find_scorer("target")).state_shape
    try:
        return choose_layers(shape, dataset.fields, len(dataset.rows), last_layer)
    except InvalidRequestError as error:
        if last_layer:
            raise InvalidRequestError(
                f"stopping at layer {last_layer:,} needs the hidden states: {error.message}"
            ) from None
        if shape:
            study.warn(f"calibrating without the model's hidden states: {error.message}.")
        return []


async def _score_with_draft(study: Study) -> Scored:
    try:
        return await _score(study, "draft")
    except UnavailableError as error:
        need = "an agreement needs an embedder or a drafter"
        raise UnavailableError(f"{need}. The drafter: {error.message}") from None


async def _score(study: Study, role: Role, layers: Sequence[int] = ()) -> Scored:
    """A row that the drafter cannot read is no failure, as the target answers it."""
    dataset, scorer = study.dataset, await study.find_scorer(role)
    scorer.read_layers(layers)
    texts = {n: record.text for n, record in dataset.rows.items() if n not in study.failed}
    title = f"Scoring with the {role}"
    with report_progress(study.settings.progress, len(texts), title) as advance:
        outcomes = await scorer.score(texts, dataset.read_contexts, advance)
    raw = {}
    for n, outcome in outcomes.items():
        if isinstance(outcome, RawAnswer):
            raw[n] = outcome
        elif role == "target":
            study.leave_out(n, outcome.message)
    rows = {n: own.to_scores(dataset.fields) for n, own in raw.items()}
    return Scored(scorer.weights, rows, raw, layers)
