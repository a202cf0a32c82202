"""One round with the drafters: when each is asked, and how long it is waited for."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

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


def exchange_drafts(
    links: Mapping[DrafterLink, list[DraftedSequence]],
    depths: Mapping[DraftedSequence, int],
    num_rows: Mapping[str, int],
    terms: Terms,
) -> dict[str, Proposal]:
    started = time.monotonic()
    proposals: dict[str, Proposal] = {}
    for link, sequences in links.items():
        if not link.runs_ahead:
            _ask(link, dict.fromkeys(sequences, 0), terms)
    for link, sequences in links.items():
        options = sequences[0].options
        if options.max_wait_ms:
            link.wait(started + options.max_wait_ms / 1000)
        elif link.runs_ahead:
            link.poll()
        else:
            # Past this, even a draft that is right saves no time.
            saved_s = terms.depth * terms.step_s
            link.wait(started + (saved_s if options.adaptive else _FIXED_DEPTH_WAIT_S))
        taken = {s: s.take_offer(depths[s], num_rows[s.id]) for s in sequences}
        proposals |= {sequence.id: proposal for sequence, proposal in taken.items()}
        if link.runs_ahead:
            _ask(link, {s: len(p.chain) for s, p in taken.items()}, terms)
    return proposals


def _ask(link: DrafterLink, num_verifying: Mapping[DraftedSequence, int], terms: Terms) -> None:
    round_, options = link.round, next(iter(num_verifying)).options
    round_.commits = [sequence.commit(count) for sequence, count in num_verifying.items()]
    round_.depth, round_.is_patient = terms.depth, bool(options.max_wait_ms)
    round_.min_chance = terms.min_chance if options.adaptive else 0.0
    round_.budget_s = terms.round_s if terms.round_s and not round_.is_patient else math.inf
    link.send()
