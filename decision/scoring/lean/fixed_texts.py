"""Prompt version 2's correction, which never changes. Its probes are eight fixed texts.

Each probability is divided by a power of its mean over those texts. For a boolean or a label, the
log-odds are lowered instead.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import logit

from decision.schema.field import Field
from decision.scoring.lean.lean import Biases, Lean, Probe, favour_middle
from decision.scoring.trie import Floats, Forest, ValueTrie
from tokentree.query import TreeQuery

PROBES = (
    "N/A",
    "Hello.",
    "What a lovely day, thank you!",
    "This is terrible and I am upset.",
    "How do I do this?",
    "The meeting is on Tuesday.",
    "Please send it to me.",
    "I saw them near the old bridge.",
)
# Some of what the probes share is a right answer to them, so not all of it is taken out.
_STRENGTH, _STRENGTH_IF_DEMONSTRATED = 0.75, 0.5
# A demonstrated field that is answered this often in the prompt has too little lean left.
_ENOUGH_SHOTS = 7
# As a share of an even probability. It bounds the bias of a value that no probe is given.
_SMOOTHING = 0.01
# The most that a label should have for a probe.
_LABEL_LOG_ODDS = -2.0
_MAX_LABEL_SHIFT, _MAX_FLAG_SHIFT = 5.0, 2.5


class FixedTextLean(Lean):
    def __init__(
        self,
        questions: Sequence[Field],
        tries: Mapping[str, ValueTrie],
        num_shots: Mapping[str, int],
    ) -> None:
        """`num_shots` has each demonstrated field, with how often the prompt answers it."""
        self._questions = [q for q in questions if _is_corrected(q, num_shots.get(q.name))]
        self._strengths = dict.fromkeys(num_shots, _STRENGTH_IF_DEMONSTRATED)
        self._forest = Forest([tries[question.id] for question in self._questions])
        query = TreeQuery(self._forest.forks) if self._questions else None
        super().__init__([Probe(text, query) for text in PROBES] if query else [])

    def estimate(self, logprobs_by_probe: Sequence[Floats]) -> Biases:
        weighed = [self._forest.weigh(logprobs) for logprobs in logprobs_by_probe]
        return {
            question.id: _estimate(
                question,
                np.array([own[index][0] for own in weighed]),
                self._strengths.get(question.name, _STRENGTH),
            )
            for index, question in enumerate(self._questions)
        }


def _is_corrected(question: Field, num_shots: int | None) -> bool:
    if question.label is not None:
        return True
    if question.is_boolean:
        return num_shots is not None and num_shots < _ENOUGH_SHOTS
    num_stated = sum(not isinstance(value, bool | None) for value in question.values)
    return num_stated > 1 and (num_shots or 0) < _ENOUGH_SHOTS


def _estimate(question: Field, by_probe: Floats, strength: float) -> Floats:
    if question.is_boolean:
        bias, true = np.zeros(2), question.find(True)
        bias[true] = -_measure_yes(logit(by_probe[:, true]), is_label=question.label is not None)
        return bias
    mean = by_probe.mean(0)
    if question.label_counts:
        by_label = _even_out(mean[:-1].reshape(2, -1).sum(0), 1, strength)
        return np.concatenate([by_label, by_label, [0]])
    # Null is the right answer to most probes, so it keeps its share.
    stated = [index for _, index in question.numbers]
    prior = favour_middle(len(stated)) if stated else 1
    stated = stated or [i for i, value in enumerate(question.values) if value is not None]
    bias = np.zeros(len(mean))
    bias[stated] = _even_out(mean[stated], prior, strength)
    return bias


def _measure_yes(log_odds: Floats, *, is_label: bool) -> float:
    """How much too readily the model says yes. A model that is sure of its no is left alone."""
    usual = float(np.median(log_odds))
    if is_label:
        return float(np.clip(usual - _LABEL_LOG_ODDS, 0, _MAX_LABEL_SHIFT))
    # A flag that is false for most probes should be so for all. Another may be true of any text.
    return float(np.clip(log_odds.max(), 0, _MAX_FLAG_SHIFT)) if usual < 0 else 0


def _even_out(mean: Floats, prior: Floats | float, strength: float) -> Floats:
    shares = mean / (mean.sum() or 1) + _SMOOTHING / len(mean)
    weights = prior * shares**-strength
    return np.asarray(np.log(weights * shares.sum() / (weights @ shares)))
