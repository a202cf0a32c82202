from dataclasses import dataclass, field

from vllm.v1.core.sched.output import SchedulerOutput

from speculative.target.sequence import Speculation

MAX_VERIFIED_ROWS = 256
"""In one step. Past about this, a forward pass is bound by arithmetic, and drafts are not free."""


@dataclass
class DraftStep(SchedulerOutput):
    """A step whose draft tokens are placeholders. The ranks fill some, and drop the others."""

    max_depth: int = 0
    speculations: dict[str, Speculation] = field(default_factory=dict)
    """Of the requests that start in this step, or start again."""
    cache_salts: dict[str, str | None] = field(default_factory=dict)
    """Of the same."""
    grammar_starts: dict[str, int] = field(default_factory=dict)
    """Where in each text its grammar applies from. That is known once any reasoning has ended."""
