"""From the answers of a document's pieces to the document's own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decision.answers.fields import VariableScores
from decision.documents.pieces import Piece
from decision.schema.field import Combine, Field, SpanSpec
from decision.scoring.pointing.spans import Quote, list_spans
from decision.scoring.scores import ContextScores
from treeserve_client.wire.response import Evidence, FieldAnswer

# Of a normal distribution: its standard deviation over its median absolute deviation.
_DEVIATIONS_PER_MEDIAN = 1.4826


class PieceScores(NamedTuple):
    piece: Piece
    scores: ContextScores


def choose_rule(variable: Field) -> Combine:
    if variable.combine:
        return variable.combine
    if variable.is_boolean:
        return "any"
    return "best" if variable.pointer or variable.allows_null else "mean"


def measure_support(variable: Field, reading: PieceScores, wanted: int | None = None) -> float:
    """How much a piece has to say under its rule, or else for the value with this index."""
    if variable.pointer:
        answer = reading.scores.known_answers[variable.name]
        if isinstance(variable.pointer, SpanSpec):
            return max(
                (p for key, p in (answer.probabilities or {}).items() if key != "null"), default=0
            )
        return 0 if answer.value is None else answer.probability
    chances = reading.scores.by_variable[variable.id].probabilities
    if wanted is not None:
        return chances[wanted]
    silent = _find_silent(variable)
    return max((chance for index, chance in enumerate(chances) if index != silent), default=0)


def average(variable: Field, readings: Sequence[PieceScores]) -> VariableScores:
    """Each piece counts by its length."""
    weights = [own.piece.num_tokens for own in readings]
    scores = [own.scores.by_variable[variable.id] for own in readings]

    def mean(rows: Sequence[list[float]]) -> list[float]:
        return list(np.average(rows, 0, weights).tolist())

    cases = [own.by_case for own in scores if own.by_case]
    by_case = {id_: mean([own[id_] for own in cases]) for id_ in cases[0]} if cases else None
    return scores[0]._replace(
        probabilities=mean([s.probabilities for s in scores]), by_case=by_case
    )


def measure_luck(variable: Field, readings: Sequence[PieceScores]) -> float:
    """The odds that the best of these would reach by chance, if over 1.

    Most pieces say nothing of a field, so their log-odds show its noise. Where they all stay far
    below even, no length of document raises a false alarm.
    """
    supports = np.clip([measure_support(variable, own) for own in readings], 1e-9, 1 - 1e-9)
    log_odds = np.log(supports / (1 - supports))
    middle = np.median(log_odds)
    spread = _DEVIATIONS_PER_MEDIAN * np.median(abs(log_odds - middle))
    highest = min(middle, 0) + spread * np.sqrt(2 * np.log(len(readings)))
    return float(np.exp(np.clip(highest, 0, np.log(len(readings)))))


def discount(variable: Field, scores: VariableScores, luck: float) -> VariableScores:
    if (silent := _find_silent(variable)) is None:
        return scores
    chances = np.array(scores.probabilities)
    chances[silent] *= luck
    return scores._replace(probabilities=(chances / chances.sum()).tolist())


def place_answer(field: Field, reading: PieceScores, luck: float) -> FieldAnswer:
    """Of a field that points, with the same discount for a span, and the document's offsets."""
    answer, piece = reading.scores.known_answers[field.name], reading.piece
    update: dict[str, object] = {}
    if answer.evidence:
        update["evidence"] = place_evidence(answer.evidence, piece)
    if isinstance(start := answer.start, int) and isinstance(end := answer.end, int):
        assert not isinstance(answer.source, list)
        passage, start, end = piece.place(answer.source, start, end)
        update |= {"start": start, "end": end, "source": passage.source}
    if isinstance(field.pointer, SpanSpec) and field.allows_null:
        chances = dict(answer.probabilities or {})
        total = 1 + (luck - 1) * chances["null"]
        chances["null"] *= luck
        update["probabilities"] = {text: chance / total for text, chance in chances.items()}
        update["probability"] = max(answer.probability, chances["null"]) / total
        if chances["null"] >= answer.probability:
            update |= dict.fromkeys(["value", "start", "end", "source"])
            update |= {} if answer.evidence is None else {"evidence": []}
    return answer.model_copy(update=update)


def join_lists(field: Field, readings: Sequence[PieceScores], num_evidence: int) -> FieldAnswer:
    """All the spans of every piece. A text that several have keeps its likeliest place."""
    found: list[Quote] = []
    evidence: dict[object, Evidence] = {}
    for piece, scores in readings:
        answer = scores.known_answers[field.name]
        assert isinstance(answer.value, list) and answer.probabilities is not None  # noqa: PT018
        assert isinstance(answer.start, list) and isinstance(answer.end, list)  # noqa: PT018
        sources = answer.source if isinstance(answer.source, list) else [None] * len(answer.value)
        for text, source, start, end in zip(
            answer.value, sources, answer.start, answer.end, strict=True
        ):
            found.append(Quote(piece.place(source, start, end), answer.probabilities[str(text)]))
        evidence |= {(e.source, e.start): e for e in place_evidence(answer.evidence or [], piece)}
    by_text = {own.stretch.text: own for own in sorted(found, key=lambda own: own.probability)}
    joined = list_spans(answer, sorted(by_text.values(), key=lambda own: -own.probability))
    likeliest = sorted(evidence.values(), key=lambda own: -own.probability)[:num_evidence]
    return joined.model_copy(update={"evidence": likeliest if num_evidence else None})


def place_evidence(evidence: Sequence[Evidence], piece: Piece) -> list[Evidence]:
    places = (piece.place(own.source, own.start, own.end) for own in evidence)
    return [
        own.model_copy(update={"source": passage.source, "start": start, "end": end})
        for own, (passage, start, end) in zip(evidence, places, strict=True)
    ]


def _find_silent(variable: Field) -> int | None:
    """The value that a piece gives if it has nothing to say."""
    rule = choose_rule(variable)
    if rule in ("any", "all"):
        return variable.find(rule == "all")
    return variable.find(None) if variable.allows_null else None
