"""One decision, from request to response. The server and the commands both run this."""

from decision.cascade import answer_with_draft
from decision.embedder_job import EmbedderJob
from decision.embedding import Embedder
from decision.job import Job
from decision.scoring.executor import Executor, QueueSlot
from tokentree.threads import run_in_thread
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse


async def decide(
    request: DecisionRequest,
    target: Executor,
    draft: Executor | None = None,
    limits: Limits = Limits(),  # noqa: B008
    slot: QueueSlot | None = None,
    embedder: Embedder | None = None,
) -> DecisionResponse:
    """Raises `DecisionError`. Cancelling it stops its work, at any stage."""
    embedded, fault = None, None
    if request.uses_embedder:
        embedded = await run_in_thread(EmbedderJob.compile, request, limits)
        if not (fault := await embedded.embed(embedder)):
            await embedded.answer()
            if embedded.is_complete:
                return embedded.respond()

    model = await target.get_model()
    job = await run_in_thread(Job.compile, request, model)
    if fault:
        await job.do_without_first_stage(fault.message)
    elif embedded:
        job.follow_embedder(embedded.embeddings, embedded.results, embedded.started)
    await job.tokenize(limits)
    if slot:
        slot.resize(job.num_tokens)
    if request.first_role == "draft":
        await answer_with_draft(job, draft, limits)
    await job.score(target, slot)
    return job.respond()
