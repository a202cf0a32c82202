"""One decision, from request to response. A server, a `LocalClient` and `evaluate` all run this."""

from functools import partial

from decision.cascade import answer_with_draft
from decision.document_job import DocumentJob
from decision.embedder_job import EmbedderJob
from decision.embedding import Embedder
from decision.format_job import FormatJob
from decision.job import Job, StartJob
from decision.schema.parse import read_fields
from decision.scoring.executor import Executor, QueueSlot
from decision.scoring_job import ScoringJob
from decision.tree_job import TreeJob
from tokentree.threads import run_in_thread
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest, Task
from treeserve_client.wire.response import DecisionResponse, Role, TaskDescription

_DEFAULT_LIMITS = Limits()


async def run_stages(
    request: DecisionRequest,
    target: StartJob,
    draft: StartJob | None = None,
    limits: Limits = _DEFAULT_LIMITS,
    slot: QueueSlot | None = None,
    embedder: Embedder | None = None,
) -> DecisionResponse:
    """Raises `DecisionError`. Cancelling it stops its work, at any stage."""
    embedded, fault = None, None
    if request.uses_embedder:
        embedded = await run_in_thread(EmbedderJob, request)
        await embedded.prepare(limits)
        fault = await embedded.embed(embedder)
        if not fault and request.first_role == "embedder":
            await embedded.score()
            if embedded.is_complete:
                return embedded.respond()

    job = await target(request, "target")
    if fault:
        await job.do_without_first_stage(fault.message)
    elif embedded:
        job.follow_embedder(embedded)
    await job.prepare(limits, slot)
    if request.first_role == "draft":
        await answer_with_draft(job, draft, limits)
    await job.score(slot)
    return job.respond()


async def decide(
    request: DecisionRequest,
    target: Executor,
    draft: Executor | None = None,
    limits: Limits = _DEFAULT_LIMITS,
    slot: QueueSlot | None = None,
    embedder: Embedder | None = None,
) -> DecisionResponse:
    """Runs the stages with the scores of these executors."""
    on_target = partial(_start_job, target, embedder)
    on_draft = partial(_start_job, draft, embedder) if draft else None
    return await run_stages(request, on_target, on_draft, limits, slot, embedder)


async def describe(
    task: Task, target: Executor, draft: Executor | None = None, embedder: Embedder | None = None
) -> TaskDescription:
    """Raises what any request with this task would. It scores nothing."""
    response = await decide(task.with_contexts([]), target, draft, embedder=embedder)
    fields = await run_in_thread(read_fields, task)
    shared = response.model_dump(exclude={"object"})
    shape = (await target.get_model()).state_shape if "target" in response.weights else None
    return TaskDescription(**shared, fields=[f.describe() for f in fields], hidden_states=shape)


async def _start_job(
    executor: Executor, embedder: Embedder | None, request: DecisionRequest, role: Role
) -> Job:
    start = partial(_start_scoring, executor, embedder, role)
    return await (DocumentJob.start(start, request) if request.chunk_tokens else start(request))


async def _start_scoring(
    executor: Executor, embedder: Embedder | None, role: Role, request: DecisionRequest
) -> ScoringJob:
    """In the prompt that the request or its profile names, or else in the model's own."""
    model, version = await executor.get_model(), request.inherit_from_profile().prompt_version
    if version is None and model.format and model.format.is_default:
        version = model.format.name
    if not isinstance(version, str):
        return await run_in_thread(TreeJob, executor, model, request, role, embedder)
    if not (model.format and model.format.name == version):
        raise InvalidRequestError(f"prompt_version: {model.name} has no {version} format")
    request = request.inherit_from_profile().model_copy(update={"prompt_version": version})
    return await run_in_thread(FormatJob, executor, model, request, role)
