"""One round with the drafters: when each is asked, and how long it is waited for."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from speculative.options import SpeculationOptions
from speculative.proposal import Proposal
from speculative.target.link import DrafterLink
from speculative.target.sequence import DraftedSequence

_FIXED_DEPTH_WAIT_S = 2.0


class Terms(NamedTuple):
    depth: int
    min_chance: float
    step_s: float
    """The time of a plain step, or 0 if that is not known."""
    round_s: float
    """Likewise, of a step with these drafts."""


class Exchange:
    """Begins once the last step's tokens are known, by asking the drafters that take turns."""

    def __init__(self, links: Mapping[DrafterLink, list[DraftedSequence]], terms: Terms) -> None:
        self._links, self._terms, self._started = links, terms, time.monotonic()
        for link, sequences in links.items():
            if not link.runs_ahead:
                _ask(link, dict.fromkeys(sequences, 0), terms)

    def take_drafts(
        self, depths: Mapping[DraftedSequence, int], num_rows: Mapping[str, int]
    ) -> dict[str, Proposal]:
        """Then asks the drafters that run ahead for what may follow."""
        proposals: dict[str, Proposal] = {}
        for link, sequences in self._links.items():
            self._await_reply(link, sequences[0].options)
            taken = {s: s.take_offer(depths[s], num_rows[s.id]) for s in sequences}
            proposals |= {sequence.id: proposal for sequence, proposal in taken.items()}
            if link.runs_ahead:
                _ask(link, {s: len(p.chain) for s, p in taken.items()}, self._terms)
        return proposals

    def _await_reply(self, link: DrafterLink, options: SpeculationOptions) -> None:
        if options.max_wait_ms:
            link.wait(self._started + options.max_wait_ms / 1000)
        elif link.runs_ahead:
            link.poll_at_step_end()
        else:
            # Past this, even a draft that is right saves no time.
            saved_s = self._terms.depth * self._terms.step_s
            link.wait(self._started + (saved_s if options.adaptive else _FIXED_DEPTH_WAIT_S))


def _ask(link: DrafterLink, num_verifying: Mapping[DraftedSequence, int], terms: Terms) -> None:
    round_, options = link.round, next(iter(num_verifying)).options
    round_.commits = [sequence.commit(count) for sequence, count in num_verifying.items()]
    round_.depth, round_.is_patient = terms.depth, bool(options.max_wait_ms)
    round_.min_chance = terms.min_chance if options.adaptive else 0.0
    is_timed = terms.round_s and not round_.is_patient
    round_.budget_s = link.step_share.value * terms.round_s if is_timed else math.inf
    link.send()
