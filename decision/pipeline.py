"""One decision, from request to response. The server and the commands both run this."""

import asyncio

from decision.cascade import answer_with_draft
from decision.job import Job
from decision.limits import Limits
from decision.request import DecisionRequest
from decision.response import DecisionResponse
from decision.scoring.executor import Executor, QueueSlot


async def decide(
    request: DecisionRequest,
    target: Executor,
    draft: Executor | None = None,
    limits: Limits = Limits(),  # noqa: B008
    slot: QueueSlot | None = None,
) -> DecisionResponse:
    """Raises `DecisionError`. Cancelling it stops its work, at any stage."""
    model = await target.get_model()
    job = await asyncio.to_thread(Job.compile, request, model)
    await job.tokenize(limits)
    if slot:
        slot.resize(job.num_tokens)
    if request.is_cascade:
        await answer_with_draft(job, draft, limits)
    await job.score(target, slot)
    return job.respond()
