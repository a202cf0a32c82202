"""The correction for a model's lean: what it answers whatever the text says.

It is measured once for each schema, on fixed texts, so it costs a context nothing. Demonstrations
do better where they apply, so it corrects only what they leave. It is part of prompt version 2.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from scipy.special import logit

from decision.answers.fields import VariableScores
from decision.schema.field import Field
from decision.scoring.trie import Floats, Forest, ValueTrie
from tokentree import TreeQuery

Biases: TypeAlias = Mapping[str, Floats]
"""By the id of a question: what is added to the log-probability of each of its replies."""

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
_STRENGTH = 0.75
# As a share of an even probability. It bounds the bias of a value that no probe is given.
_SMOOTHING = 0.01
# A label should not apply to the probes. One that is already this unlikely is left alone.
_PROBE_LOG_ODDS, _MAX_LABEL_SHIFT = -2.0, 5.0
_MIDDLE_WEIGHT = 3


class Lean:
    """Scoring `query` after each of `PROBES` gives what `estimate` takes."""

    def __init__(
        self,
        questions: Sequence[Field],
        tries: Mapping[str, ValueTrie],
        demonstrated: Collection[str],
    ) -> None:
        self._questions = [q for q in questions if _is_corrected(q, q.name in demonstrated)]
        self._forest = Forest([tries[question.id] for question in self._questions])
        self.query = TreeQuery(self._forest.forks) if self._questions else None
        self.biases: Biases | None = None if self.query else {}
        """Kept by the first request that measures them, under the lock."""
        self.lock = asyncio.Lock()

    def estimate(self, logprobs_by_probe: Sequence[Floats]) -> Biases:
        weighed = [self._forest.weigh(logprobs) for logprobs in logprobs_by_probe]
        return {
            question.id: _estimate(question, np.array([own[index][0] for own in weighed]))
            for index, question in enumerate(self._questions)
        }


def add_bias(scores: VariableScores, bias: Floats) -> VariableScores:
    weights = np.exp(bias) * scores.probabilities
    return scores._replace(probabilities=(weights / weights.sum()).tolist())


def _is_corrected(question: Field, is_demonstrated: bool) -> bool:
    if question.label is not None:
        return True
    # A flag may rightly be true of any text, or false, so the probes say nothing about its lean.
    num_stated = sum(not isinstance(value, bool | None) for value in question.values)
    return num_stated > 1 and not is_demonstrated


def _estimate(question: Field, by_probe: Floats) -> Floats:
    if question.label is not None:
        log_odds = logit(np.median(by_probe[:, 0]))
        return np.array([-np.clip(log_odds - _PROBE_LOG_ODDS, 0, _MAX_LABEL_SHIFT), 0])
    mean = by_probe.mean(0)
    if question.label_counts:
        by_label = _even_out(mean[:-1].reshape(2, -1).sum(0), 1)
        return np.concatenate([by_label, by_label, [0]])
    # Null is the right answer to most probes, so it keeps its share.
    stated = [index for _, index in question.numbers]
    prior = _favour_middle(len(stated)) if stated else 1
    stated = stated or [i for i, value in enumerate(question.values) if value is not None]
    bias = np.zeros(len(mean))
    bias[stated] = _even_out(mean[stated], prior)
    return bias


def _even_out(mean: Floats, prior: Floats | float) -> Floats:
    shares = mean / (mean.sum() or 1) + _SMOOTHING / len(mean)
    weights = prior * shares**-_STRENGTH
    return np.asarray(np.log(weights * shares.sum() / (weights @ shares)))


def _favour_middle(size: int) -> Floats:
    """When the model is unsure of a number, one in the middle is the least wrong."""
    return np.asarray(_MIDDLE_WEIGHT - (_MIDDLE_WEIGHT - 1) * abs(np.linspace(-1, 1, size)))
