"""Which branches a round continues, and how far. `depths` has the longest draft wanted of each."""

from collections.abc import Mapping

from speculative.drafter.model import DraftModel
from speculative.drafter.sequence import Branch, OpenSequence
from speculative.protocol import SequenceState


def draft_in_turn(model: DraftModel, depths: Mapping[OpenSequence, int], min_chance: float) -> None:
    """While the targets wait."""
    needs = {s.chain: depth - len(s.chain.tokens) for s, depth in depths.items()}
    num_passes = max(needs.values())
    last = model.max_len - num_passes
    if chains := [chain for chain, need in needs.items() if need > 0 and chain.length <= last]:
        model.roll_out(chains, num_passes, min_chance)


def draft_ahead(model: DraftModel, depths: Mapping[OpenSequence, int], budget_s: float) -> int:
    """For after the step that the targets have just begun, however it may end.

    Gives the number of passes.
    """
    # The first token of each draft must foresee the target's own.
    num_passes = max(depths.values()) + 1
    if model.pass_s:
        num_passes = int(max(1, min(num_passes, budget_s / model.pass_s)))
    sequences = [s for s in depths if s.chain.length + num_passes <= model.max_len]
    if not sequences:
        return 0
    num_forks = model.count_free_rows(sequences) // len(sequences) - 1
    # Where a chain has no guess yet at the target's own token, it can fork there after one pass.
    late_forks = {
        sequence: count
        for sequence in sequences
        if num_passes > 1
        and len(sequence.chain.tokens) == sequence.num_verifying
        and (count := num_forks // (sequence.num_verifying + 1)) > 0
    }
    for sequence in sequences:
        sequence.fork(num_forks - late_forks.get(sequence, 0))
    # One token more than a draft gives the next round the corrections of its last one.
    growing = {s for s in sequences if len(s.chain.tokens) < s.num_verifying + depths[s] + 2}

    def list_branches() -> list[Branch]:
        # A model that is short of room may drop branches, and whole sequences.
        ready = (s for s in sequences if s.state is SequenceState.READY)
        return [b for s in ready for b in [s.chain] * (s in growing) + s.corrections]

    if late_forks:
        model.roll_out(list_branches(), 1, 0.0)
        for sequence, count in late_forks.items():
            sequence.fork(count, sequence.num_verifying)
    if not (branches := list_branches()):
        return 0
    model.roll_out(branches, num_passes - bool(late_forks), 0.0)
    return num_passes
