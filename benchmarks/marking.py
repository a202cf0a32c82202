"""A task's figures. Its score is its fields' mean accuracy, with micro F1 for a list."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from benchmarks.tasks import Row, Task
from decision.schema.examples import find_contradiction
from decision.schema.field import Field

Answer = dict[str, Any]
"""One row's `values` by field, and whatever else a method knows."""

_NUM_RESAMPLES = 1000


def answer_majority(task: Task) -> Answer:
    """Each field's commonest value in the training rows."""

    def find_commonest(name: str) -> Any:
        counts = Counter(repr(row.truth[name]) for row in task.train)
        return max((row.truth[name] for row in task.train), key=lambda value: counts[repr(value)])

    return {"values": {field.name: find_commonest(field.name) for field in task.fields}}


def mark(task: Task, rows: list[Row], answers: list[Answer]) -> dict[str, Any]:
    pairs = list(zip(rows, answers, strict=True))
    counts = np.array([[_count(field, *pair) for field in task.fields] for pair in pairs])
    resamples = np.random.default_rng(0).integers(len(rows), size=(_NUM_RESAMPLES, len(rows)))
    figures = {
        "rows": len(rows),
        "score": _score(counts).mean(),
        "standard_error": _score(counts[resamples]).mean(-1).std(),
    }
    for field, score in zip(task.fields, _score(counts), strict=True):
        figures |= {field.name: score} if len(task.fields) > 1 else {}
        figures |= {f"{field.name}_{key}": x for key, x in _detail(field, pairs).items()}
    if dependent := task.with_dependence():
        are_allowed = [not find_contradiction(dependent.fields, a["values"]) for a in answers]
        figures["allowed"] = fmean(are_allowed)
    if "fields" in answers[0]:
        figures |= _check_promises(task, pairs)
    for cost in ("tokens", "ms", "escalated"):
        figures |= {cost: fmean(a[cost] for a in answers)} if cost in answers[0] else {}
    return figures


def count_changes(fields: Sequence[Field], first: list[Answer], second: list[Answer]) -> float:
    """The share of answers that differ."""
    return fmean(
        _as_set(field, a["values"][field.name]) != _as_set(field, b["values"][field.name])
        for a, b in zip(first, second, strict=True)
        for field in fields
    )


def _check_promises(task: Task, pairs: list[tuple[Row, Answer]]) -> dict[str, float]:
    """Over all fields' answers."""
    marked = [
        (answer["fields"][field.name], field, _as_set(field, row.truth[field.name]))
        for row, answer in pairs
        for field in task.fields
    ]
    if marked[0][0].abstain is None:
        return {}
    wrong = [_as_set(f, own.value) != truth for own, f, truth in marked if not own.abstain]
    return {
        "answered": len(wrong) / len(marked),
        "answered_error": fmean(wrong or [0]),
        "coverage": fmean(truth <= set(map(repr, own.prediction_set)) for own, _, truth in marked),
        "set_size": fmean(len(own.prediction_set) for own, *_ in marked),
    }


def _as_set(field: Field, value: Any) -> set[str]:
    return set(map(repr, value if field.label_counts else [value]))


def _count(field: Field, row: Row, answer: Answer) -> tuple[int, int]:
    """F1's numerator and denominator. For single values, their ratio is the accuracy."""
    truth, given = (_as_set(field, own[field.name]) for own in (row.truth, answer["values"]))
    return 2 * len(truth & given), len(truth) + len(given)


def _score(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(-3)
    return totals[..., 0] / totals[..., 1].clip(min=1)


def _detail(field: Field, pairs: list[tuple[Row, Answer]]) -> dict[str, float]:
    truths = [row.truth[field.name] for row, _ in pairs]
    values = [answer["values"][field.name] for _, answer in pairs]
    if field.label_counts:
        return {
            "length": fmean(len(set(v)) for v in values),
            "true_length": fmean(map(len, truths)),
        }
    if not field.ascending:
        return {}
    figures = {"mean_error": fmean(abs(v - t) for v, t in zip(values, truths, strict=True))}
    expected = [a.get("expected", a["values"])[field.name] for _, a in pairs]
    if len(set(expected)) > 1 and len(set(truths)) > 1:
        figures["rank_correlation"] = spearmanr(expected, truths).statistic
    return figures
