from dataclasses import dataclass, field

from vllm.v1.core.sched.output import SchedulerOutput

from speculative import Draft


@dataclass
class DraftStep(SchedulerOutput):
    """A step as the ranks receive it, with each draft's tree and distribution."""

    drafts: dict[str, Draft] = field(default_factory=dict)
    depth: int = 0
    """What the drafts were asked for."""


def find_drafts(step: SchedulerOutput) -> dict[str, Draft]:
    if isinstance(step, DraftStep):
        return step.drafts
    # vLLM's warm-up writes steps of its own.
    return {id_: Draft.of([tokens]) for id_, tokens in step.scheduled_spec_decode_tokens.items()}
