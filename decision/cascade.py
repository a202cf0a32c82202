"""The draft model answers first, and the target only what the draft is unsure of."""

import asyncio
from collections.abc import Awaitable, Callable

from decision.answers.fields import weigh_decision
from decision.calibration.compatibility import MismatchError
from decision.calibration.thresholds import ANSWER_ALL
from decision.errors import DecisionError
from decision.job import Job
from decision.response import DecisionResponse, Result
from decision.scoring.model import Model


async def ask_draft_first(
    job: Job, draft: Model, run: Callable[[Job], Awaitable[DecisionResponse]]
) -> None:
    """Settles some of `job`'s contexts. A drafter that fails leaves them all to the target."""
    request = job.request.model_copy(update={"on_error": "item"})
    try:
        response = await run(await asyncio.to_thread(Job, request, draft, job.limits, "draft"))
    except MismatchError:
        raise
    except DecisionError as error:
        job.do_without_draft(error.message)
        return
    errors = [result.error for result in response.results if not isinstance(result, Result)]
    # A text too long for the draft went to the target in calibration too. A fault did not.
    if fault := next((error for error in errors if error.code >= 500), None):
        job.do_without_draft(fault.message)
        return
    floor = request.cascade_threshold or ANSWER_ALL
    sure = {
        index: result
        for index, result in enumerate(response.results)
        if isinstance(result, Result) and weigh_decision(result.fields) > floor
    }
    job.adopt(sure, response)
