"""Prompt version 4's correction, which never changes. Each value's description is a probe for it.

Every value is then the right answer once, so a model without a lean gives each the same mean
log-probability. One that is sure and right on all the probes is left alone.

Numbers have no probes. A model overuses the ends of a scale, so their middle is favoured.
"""

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from decision.schema.field import Field
from decision.scoring.lean.lean import Biases, Lean, Probe, favour_middle
from decision.scoring.trie import Floats, Forest, ValueTrie
from tokentree.query import TreeQuery

# A question's probes cost the square of its values.
_MAX_VALUES, _MAX_PROBES, _MAX_CHARACTERS = 32, 96, 200
_NOTHING = "N/A"
# Lower probabilities all mean no.
_FLOOR = 1e-4
# Some values are close to many others, which is no lean.
_STRENGTH = 0.5


class OwnTextLean(Lean):
    def __init__(self, questions: Sequence[Field], tries: Mapping[str, ValueTrie]) -> None:
        """If the probes are too many, the questions that need the most go without."""
        self._forests: list[tuple[Field, Forest]] = []
        probes: list[Probe] = []
        for question in sorted(filter(_has_names, questions), key=lambda q: (len(q.texts), q.id)):
            if len(probes) + len(question.texts) > _MAX_PROBES:
                break
            forest = Forest([tries[question.id]])
            query = TreeQuery(forest.forks)
            probes += [Probe(text, query) for text in _describe_values(question)]
            self._forests.append((question, forest))
        super().__init__(probes)
        self._priors = {q.id: _make_prior(q) for q in questions if len(q.numbers) > 2}
        if not probes:
            self.biases = self._priors

    def estimate(self, logprobs_by_probe: Sequence[Floats]) -> Biases:
        remaining, biases = iter(logprobs_by_probe), dict(self._priors)
        for question, forest in self._forests:
            own = islice(remaining, len(question.texts))
            by_probe = np.array([forest.weigh(logprobs)[0][0] for logprobs in own])
            biases[question.id] = _estimate(question, by_probe)
        return biases


def _make_prior(question: Field) -> Floats:
    weights, bias = favour_middle(len(question.numbers)), np.zeros(len(question.texts))
    # Null keeps its weight beside the average number.
    bias[[index for _, index in question.numbers]] = np.log(weights / weights.mean())
    return bias


def _has_names(question: Field) -> bool:
    """A number or a boolean is no text that it would be the answer to."""
    names = [value for value in question.values if value is not None]
    return 1 < len(names) <= _MAX_VALUES and all(isinstance(name, str) for name in names)


def _describe_values(question: Field) -> list[str]:
    names = [str(value or "").replace("_", " ") for value in question.values]
    pairs = zip(question.notes or names, names, strict=True)
    return [(note.strip() or name.strip() or _NOTHING)[:_MAX_CHARACTERS] for note, name in pairs]


def _estimate(question: Field, by_probe: Floats) -> Floats:
    if not question.label_counts:
        return _even_out(by_probe)
    alone, followed = np.split(by_probe[:, :-1], 2, axis=1)
    by_label = _even_out(alone + followed)
    return np.concatenate([by_label, by_label, [0]])


def _even_out(by_probe: Floats) -> Floats:
    shares = by_probe / by_probe.sum(1, keepdims=True).clip(np.finfo(float).tiny)
    means = np.log(shares + _FLOOR).mean(0)
    return np.asarray(_STRENGTH * (means.mean() - means))
