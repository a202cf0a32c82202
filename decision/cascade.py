"""The draft model answers first, and the target only what the draft is unsure of."""

from decision.answers.fields import is_sure
from decision.calibration.compatibility import MismatchError
from decision.job import Job, StartJob
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.response import Result


async def answer_with_draft(job: Job, draft: StartJob | None, limits: Limits) -> None:
    """Answers some of `job`'s contexts. A drafter that fails leaves them all to the target."""
    request = job.request.model_copy(update={"on_error": "item"})
    try:
        if draft is None:
            raise DecisionError("none is configured")
        draft_job = await draft(request, "draft")
        await draft_job.prepare(limits)
        await draft_job.score()
        response = draft_job.respond()
        for result in response.results:
            # A text too long for the draft went to the target in calibration too. A fault did not.
            if not isinstance(result, Result) and result.error.code >= 500:
                raise DecisionError(result.error.message)
    except MismatchError:
        raise
    except DecisionError as error:
        await job.do_without_first_stage(error.message)
        return
    sure = {
        index: result
        for index, result in enumerate(response.results)
        if isinstance(result, Result) and is_sure(result.fields, request.cascade_threshold)
    }
    job.adopt(sure, response)
