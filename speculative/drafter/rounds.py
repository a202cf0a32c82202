"""Which branches a round continues, and how far. `depths` has the longest draft wanted of each."""

from collections.abc import Mapping

from speculative.drafter.model import DraftModel
from speculative.drafter.recent import RecentTime
from speculative.drafter.sequence import DraftBranch, OpenSequence

# Beside its passes, a round takes time for each row, and as much as for this many more.
_FIXED_ROWS = 32
# So many corrections cost little, and gain more than a further pass would.
_FIRST_FORKS = 8


def draft_in_turn(model: DraftModel, depths: Mapping[OpenSequence, int], min_chance: float) -> None:
    """While the targets wait."""
    needs = {s.chain: depth - len(s.chain.tokens) for s, depth in depths.items()}
    num_passes = max(needs.values())
    last = model.max_len - num_passes
    if chains := [chain for chain, need in needs.items() if need > 0 and chain.length <= last]:
        model.roll_out(chains, num_passes, min_chance)


class RunAhead:
    """Drafts for after the step that the targets have just begun, however it may end.

    A reply that misses the step's end is worth little. So the step's time goes to as many passes
    as fit, and what is left goes to corrections.
    """

    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._row_time = RecentTime()
        self._num_passes = 0
        self._branches: list[DraftBranch] = []

    def draft(self, depths: Mapping[OpenSequence, int], budget_s: float) -> None:
        model = self._model
        # The first token of each draft must foresee the target's own.
        most_passes = max(depths.values()) + 1
        if not (sequences := [s for s in depths if s.chain.length + most_passes <= model.max_len]):
            return
        num_passes, num_rows = self._fit(
            budget_s, most_passes, len(sequences), model.count_free_rows(sequences)
        )
        branches, num_forks = [], num_rows - len(sequences)
        for index, sequence in enumerate(sequences):
            sequence.fork(num_forks // (len(sequences) - index))
            num_forks -= len(sequence.corrections)
            # One token more than a draft gives the next round the corrections of its last one.
            if len(sequence.chain.tokens) < sequence.num_verifying + depths[sequence] + 2:
                branches.append(sequence.chain)
            branches += sequence.corrections
        if branches:
            model.roll_out(branches, num_passes, 0.0)
            self._num_passes, self._branches = num_passes, branches

    def end_round(self, seconds: float) -> None:
        """`seconds` is its time from the first message to the last reply."""
        branches, self._branches = self._branches, []
        if branches:
            rest_s = max(0.0, seconds - self._num_passes * self._model.pass_s)
            self._row_time.record(rest_s / (_FIXED_ROWS + len(branches)))
        # The next round needs these, and the replies are still on their way.
        for guesses in {branch.sources[-1][0] for branch in branches if branch.sources}:
            _ = guesses.chances

    def _fit(
        self, budget_s: float, most_passes: int, num_chains: int, most_rows: int
    ) -> tuple[int, int]:
        """The passes, and the rows of each. With a single pass, it would never get ahead."""
        pass_s, row_s = self._model.pass_s, self._row_time.seconds
        if not (pass_s and row_s):
            return most_passes, most_rows
        budget_s -= _FIXED_ROWS * row_s
        fitting = (budget_s - (num_chains + _FIRST_FORKS) * row_s) / pass_s
        num_passes = int(max(2, min(most_passes, fitting)))
        return num_passes, int(min(most_rows, (budget_s - num_passes * pass_s) / row_s))
