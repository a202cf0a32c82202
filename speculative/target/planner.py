"""Decides who gets a draft in each step, and fetches the drafts."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

from speculative.proposal import Proposal
from speculative.protocol import SequenceState
from speculative.target.acceptance import Acceptance
from speculative.target.drafters import Drafters
from speculative.target.exchange import Exchange, Terms
from speculative.target.link import DrafterLink
from speculative.target.lookup import MATCH_LENGTHS
from speculative.target.pacer import PLAIN, Pace, Pacer, Stopwatch
from speculative.target.sequence import DraftedSequence

_LOOKUP_PRIORS = dict(zip(MATCH_LENGTHS, (0.3, 0.5, 0.8), strict=True))
# On a CPU, a further guess pays for its pass and its row only if the draft so far is this likely.
_MIN_CHANCE = 0.55
# Choosing takes time for each sequence. After it chose no drafts, it rests a step for each so many.
_SEQUENCES_A_REST = 4

_Sources: TypeAlias = dict[DraftedSequence, Acceptance]


@dataclass
class StepPlan:
    """Made before the last step's tokens are known. One depth serves all, as only batches of one
    width replay a decode's CUDA graph."""

    pace: Pace = PLAIN
    sources: _Sources = field(default_factory=dict)
    links: dict[DrafterLink, list[DraftedSequence]] = field(default_factory=dict)


class DraftPlanner:
    def __init__(self, steps_overlap: bool) -> None:
        """Steps overlap on a GPU, where a draft's rows cost the same however few are filled."""
        self._min_chance = 0.0 if steps_overlap else _MIN_CHANCE
        self.sequences: dict[str, DraftedSequence] = {}
        self.pools: dict[str, Drafters] = defaultdict(lambda: Drafters(not steps_overlap))
        self._lookups = {length: Acceptance(prior) for length, prior in _LOOKUP_PRIORS.items()}
        self._get_pacer = cache(Pacer)
        self._pacer = self._get_pacer(1)
        self._stopwatch = Stopwatch(steps_overlap)
        self._step = self._last_resting_step = 0
        self._exchange: Exchange | None = None
        self._last_plan = self._plan = StepPlan()

    def add(self, sequence: DraftedSequence) -> None:
        self.sequences[sequence.id] = sequence
        self._last_resting_step = 0
        if sequence.pool and (pool := self.pools[sequence.pool]).is_in_use:
            # The drafter then reads the prompt while the target does.
            pool.poll()
            pool.open(sequence)

    def remove(self, sequence_id: str) -> None:
        if sequence := self.sequences.pop(sequence_id, None):
            self.release(sequence)

    def release(self, sequence: DraftedSequence) -> None:
        """From its drafter. It is opened again when it is next drafted."""
        if sequence.pool:
            self.pools[sequence.pool].release(sequence)

    def plan(
        self, sequences: list[DraftedSequence], batch_size: int, max_depth: int, is_decode: bool
    ) -> StepPlan:
        """For every step. `sequences` are those of the batch that could take a draft."""
        if is_decode:
            self._stopwatch.stop(time.perf_counter())
        self._step += 1
        self._pacer = self._get_pacer(1 << (batch_size - 1).bit_length())
        is_resting = self._step <= self._last_resting_step
        for pool in () if is_resting else self.pools.values():
            pool.poll()
        links = [link for pool in self.pools.values() for link in pool.links]
        for link in links:
            link.give_turn()
        started = time.perf_counter()
        plan = StepPlan()
        if sequences and not is_resting:
            plan = self._choose(sequences, batch_size, max_depth)
            if plan.pace == PLAIN and self._may_rest(sequences):
                self._last_resting_step = self._step + len(sequences) // _SEQUENCES_A_REST
        self._last_plan, self._plan, self._exchange = self._plan, plan, None

        for link in links:
            link.send()
        is_timed = is_decode and sequences and not any(link.slows_the_target for link in links)
        self._stopwatch.start((self._pacer, plan.pace) if is_timed else None, started)
        return plan

    def _may_rest(self, sequences: list[DraftedSequence]) -> bool:
        """Not while a drafter is being waited for."""
        return all(
            s.options.adaptive and not (s.pool and self.pools[s.pool].is_in_use) for s in sequences
        )

    @property
    def takes_turns(self) -> bool:
        """Whether a drafter of the last plan can begin only once the last step has ended."""
        return not all(link.runs_ahead for link in self._plan.links)

    def ask(self) -> Exchange:
        """For the last plan's drafts, once the texts are up to date."""
        if not self._exchange:
            pace = self._plan.pace
            seconds = map(self._pacer.get_seconds, (PLAIN, pace))
            terms = Terms(pace.depth, self._min_chance, *seconds)
            self._exchange = Exchange(self._plan.links, terms)
        return self._exchange

    def propose(self, num_rows: dict[str, int]) -> dict[str, Proposal]:
        """The drafts for the last plan, once the texts are up to date. Each fits its rows."""
        plan, pace = self._plan, self._plan.pace
        depths = {s: min(pace.depth, s.room, num_rows[s.id]) for s in plan.sources}
        proposals = self.ask().take_drafts(depths, num_rows)
        # A drafter that runs ahead has nothing for a sequence's first round.
        cold = {
            sequence
            for link, sequences in plan.links.items()
            if link.runs_ahead
            for sequence in set(sequences).difference(self._last_plan.links.get(link, ()))
        }
        counts = Counter(plan.sources.values())
        for sequence, acceptance in plan.sources.items():
            if sequence.id not in proposals:
                proposals[sequence.id] = sequence.propose_locally(depths[sequence])
            if sequence not in cold and sequence.state is not SequenceState.READING:
                sequence.trial = acceptance, depths[sequence], 1 / counts[acceptance]
        return proposals

    def _choose(
        self, sequences: list[DraftedSequence], batch_size: int, max_depth: int
    ) -> StepPlan:
        local = {
            sequence: acceptance
            for sequence in sequences
            if (acceptance := sequence.prediction_acceptance or self._lookups.get(sequence.match()))
        }
        available = {name: pool for name, pool in self.pools.items() if pool.is_available}
        remote = {s: available[s.pool].acceptance for s in sequences if s.pool in available}
        pace = self._choose_pace(local, remote, batch_size, max_depth)
        if not self._pacer.get_seconds(PLAIN) and pace == PLAIN:
            return StepPlan()  # to time it, which is no verdict on the drafters
        for name in {sequence.pool for sequence in remote if sequence.pool}:
            available[name].is_in_use = name in pace.pools
        if not pace.pools:
            return StepPlan(pace, local if pace.depth else {})

        links = defaultdict(list)
        for sequence in remote:
            pool = available[str(sequence.pool)]
            pool.open(sequence)
            is_ready = sequence.state is SequenceState.READY or sequence.options.max_wait_ms
            if is_ready and (link := pool.find_link(sequence)) and not link.is_late:
                links[link].append(sequence)
        ready = {sequence: remote[sequence] for group in links.values() for sequence in group}
        if len(ready) < len(remote):
            pace = self._choose_pace(local, ready, batch_size, max_depth)
        if not pace.pools:
            return StepPlan(pace, local if pace.depth else {})
        return StepPlan(pace, local | ready, links)

    def _choose_pace(
        self, local: _Sources, remote: _Sources, batch_size: int, max_depth: int
    ) -> Pace:
        if not (sources := local | remote):
            return PLAIN
        pools = frozenset(sequence.pool for sequence in remote if sequence.pool)
        depth = min(max_depth, *(sequence.options.max_depth for sequence in sources))
        if not any(sequence.options.adaptive for sequence in sources):
            return Pace(depth, pools)
        yields = {PLAIN: float(batch_size)}
        for asked, drafted in {frozenset[str](): local, pools: sources}.items():
            if not drafted:
                continue
            # A drafter that ends each draft by itself needs no other limit.
            needs_limit = not (asked and all(self.pools[name].stop_when_unsure for name in asked))
            counts = self._count_tokens(drafted, batch_size, depth)
            depths = range(1 if needs_limit else max(1, depth), depth + 1)
            yields |= {Pace(own, asked): counts[own] for own in depths}
        return self._pacer.choose(yields)

    def _count_tokens(self, sources: _Sources, batch_size: int, max_depth: int) -> list[float]:
        """What a round is expected to yield at each depth."""
        tokens = [float(batch_size)] * (max_depth + 1)
        for acceptance, count in Counter(sources.values()).items():
            gains = acceptance.estimate(max_depth, self._step, count)
            tokens = [total + count * gain for total, gain in zip(tokens, gains, strict=True)]
        return tokens
