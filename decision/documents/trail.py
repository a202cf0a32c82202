"""Follows each field through one long context: from its best pieces to their best windows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from decision.documents import combining
from decision.documents.combining import PieceScores
from decision.documents.pieces import Piece
from decision.schema.field import Field, SpanSpec
from decision.schema.screening import screen
from decision.scoring.scores import ContextScores
from treeserve_client.wire.response import ResultUsage

# So many go on to the next stage, unless they have less than this share of the best one's support.
_MAX_KEPT, _MIN_PIECE_SHARE, _MIN_WINDOW_SHARE = 2, 0.1, 0.5


@dataclass
class Trail:
    pieces: list[PieceScores] = field(default_factory=list)
    """Each was screened for every field."""
    windows: list[PieceScores] = field(default_factory=list)
    """Each was screened for the fields that chose its piece."""
    finalists: list[PieceScores] = field(default_factory=list)
    """Windows that were asked as a short context is."""

    def choose_pieces(self, variables: Iterable[Field]) -> dict[Piece, list[Field]]:
        """Each with the variables that it has most to say for."""
        chosen = defaultdict(list)
        for variable in variables:
            for own in self._keep_best(variable, self.pieces, _MIN_PIECE_SHARE):
                chosen[own.piece].append(variable)
        return chosen

    def choose_windows(self, variable: Field) -> list[Piece]:
        best = self._keep_best(variable, self._list_windows(variable), _MIN_WINDOW_SHARE)
        return [own.piece for own in best]

    def combine(
        self, variables: Iterable[Field], followed: Sequence[Field], num_evidence: int
    ) -> tuple[ContextScores, dict[str, Piece]]:
        """Also gives, by field, the window in which to look for its evidence."""
        usages = [own.scores.usage for own in self.pieces + self.windows + self.finalists]
        usage = ResultUsage(
            context_tokens=sum(own.context_tokens for own in usages),
            scored_rows=sum(own.scored_rows for own in usages),
        )
        scores, supports = ContextScores({}, {}, usage, None), []
        states: dict[tuple[str, int], np.ndarray] = {}
        for variable in variables:
            if is_gathered(variable):
                joined = combining.join_lists(variable, self.pieces, num_evidence)
                scores.known_answers[variable.name] = joined
            elif combining.choose_rule(variable) == "mean":
                scores.by_variable[variable.id] = combining.average(variable, self.pieces)
        for variable in followed:
            luck = combining.measure_luck(
                screen(variable), self.pieces + self._list_windows(variable)
            )
            support, best = self._find_winner(variable, trusts_screening=luck == 1)
            supports.append((support, variable.name, best.piece))
            asked = next(own.scores for own in self.finalists if own.piece is best.piece)
            states |= {k: s for k, s in (asked.states or {}).items() if k[0] == variable.id}
            if variable.pointer:
                scores.known_answers[variable.name] = combining.place_answer(variable, best, luck)
            elif combining.choose_rule(variable) != "mean":
                own = best.scores.by_variable[variable.id]
                scores.by_variable[variable.id] = combining.discount(variable, own, luck)
        sources = {name: piece for _, name, piece in sorted(supports, key=lambda own: own[0])}
        return scores._replace(states=states or None), sources

    def _find_winner(self, variable: Field, trusts_screening: bool) -> tuple[float, PieceScores]:
        """Each way of asking misses some answers, so the surer one counts."""
        windows = self.choose_windows(variable)
        readings = self.finalists
        if trusts_screening and not variable.pointer:
            readings = readings + self._list_windows(variable)
        return self._rank(variable, [own for own in readings if own.piece in windows])[0]

    def _list_windows(self, variable: Field) -> list[PieceScores]:
        return [
            own
            for own in self.windows
            if variable.id in own.scores.by_variable or variable.name in own.scores.known_answers
        ]

    def _keep_best(
        self, variable: Field, readings: list[PieceScores], min_share: float
    ) -> list[PieceScores]:
        ranked = self._rank(screen(variable), readings)[:_MAX_KEPT]
        return [own for support, own in ranked if support >= min_share * ranked[0][0]]

    def _rank(
        self, variable: Field, readings: list[PieceScores]
    ) -> list[tuple[float, PieceScores]]:
        """With each one's support. Under `mean`, that is for the value that the pieces chose."""
        wanted = None
        if combining.choose_rule(variable) == "mean":
            wanted = int(np.argmax(combining.average(variable, self.pieces).probabilities))
        pairs = ((combining.measure_support(variable, own, wanted), own) for own in readings)
        return sorted(pairs, key=lambda pair: -pair[0])


def is_gathered(variable: Field) -> bool:
    """A list of spans takes those of every piece."""
    return isinstance(variable.pointer, SpanSpec) and variable.pointer.is_list
