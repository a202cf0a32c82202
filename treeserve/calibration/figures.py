"""What `treeserve evaluate` reports. Its JSON is these models."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from pydantic import BaseModel
from scipy.stats import binomtest, spearmanr

from decision.calibration.thresholds import count_rows_for_error, find_answer_floor
from decision.schema.field import Field
from treeserve.calibration.dataset import Record
from treeserve.calibration.labels import as_value
from treeserve.calibration.marks import Mark, Marks
from treeserve_client.wire.response import Value

_NUM_BINS, _NUM_CONFUSIONS, _MAX_CURVE_POINTS = 10, 5, 200
_MAX_TEXT_LENGTH = 300


class Bin(BaseModel):
    probability: float
    accuracy: float
    rows: int


class Confusion(BaseModel):
    label: Value | list[Value]
    answer: Value | list[Value]
    rows: int


class Recall(BaseModel):
    value: Value
    rows: int
    """That have it as their label, or among their labels."""
    recall: float
    """The share of those that were answered with it."""


class WrongAnswer(BaseModel):
    line: int
    place: str
    """The line or row in words, with its file if there are several."""
    field: str
    label: Value | list[Value]
    answer: Value | list[Value]
    probability: float
    abstain: bool | None
    text: str


class Figures(BaseModel):
    rows: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    majority_accuracy: float
    """Of always giving the commonest label."""
    uncorrected_accuracy: float | None = None
    """The model's own, where `calibrate` shows it."""
    calibration_error: float
    automatable: float
    """The share that these rows prove can be answered within `max_error`."""
    automatable_in_hindsight: float
    reliability: list[Bin]
    risk_coverage: list[tuple[float, float]]
    """A share of the rows, surest first, and the error among them."""
    recalls: list[Recall] = []
    """Of each value that is some row's label, lowest first."""
    confusions: list[Confusion] = []
    f1: float | None = None
    mean_error: float | None = None
    """Of a number: how far the answer is from the label, where neither is null."""
    rank_correlation: float | None = None
    """Spearman's, of `expected_value` with the label. Null if either never varies."""
    coverage: float | None = None
    set_size: float | None = None
    answered: float | None = None
    answered_error: float | None = None


class Evaluation(BaseModel):
    model: str | None = None
    warnings: list[str] = []
    max_error: float
    confidence: float
    rows_needed: int
    """The fewest that can prove `max_error`, if all of them are right."""
    failed_rows: int = 0
    unlabelled_rows: int = 0
    example_rows: int = 0
    unlabelled_fields: list[str]
    fields: dict[str, Figures]
    decision: Figures | None
    """Of the rows that have every label."""
    escalated: float | None = None
    """In a cascade, the share of the rows that went to the target."""
    wrong: list[WrongAnswer] = []
    """Surest first, as the label is then the likeliest to be at fault."""


def evaluate(marks: Marks, max_error: float, confidence: float) -> Evaluation:
    measure = partial(_measure, max_error=max_error, confidence=confidence)
    fields = {
        field.name: measure(own, [m.label for m in own]).model_copy(update=_detail(field, own))
        for field in marks.fields
        if (own := marks.by_field[field.name])
    }
    decision = measure(marks.decisions, marks.decision_labels) if marks.decisions else None
    return Evaluation(
        max_error=max_error,
        confidence=confidence,
        rows_needed=count_rows_for_error(max_error, confidence),
        unlabelled_fields=[field.name for field in marks.fields if field.name not in fields],
        fields=fields,
        decision=decision,
    )


def list_wrong_answers(marks: Marks, records: Mapping[int, Record]) -> list[WrongAnswer]:
    wrong = [
        WrongAnswer(
            line=records[mark.row].line,
            place=records[mark.row].place,
            field=field.name,
            label=as_value(field, mark.label),
            answer=as_value(field, mark.reported),
            probability=mark.probability,
            abstain=mark.abstain,
            # Half an emoji cannot be written.
            text=str(records[mark.row].text)[:_MAX_TEXT_LENGTH].encode(errors="replace").decode(),
        )
        for field in marks.fields
        for mark in marks.by_field[field.name]
        if not mark.is_right
    ]
    return sorted(wrong, key=lambda own: -own.probability)


def _measure(
    marks: list[Mark], labels: Sequence[Hashable], max_error: float, confidence: float
) -> Figures:
    probabilities, are_right = [m.probability for m in marks], [m.is_right for m in marks]
    low, high = binomtest(sum(are_right), len(marks)).proportion_ci(0.95, "wilson")
    bins, curve = _bin(marks), _trace_risk(marks)
    floor = find_answer_floor(probabilities, are_right, max_error, confidence)
    answered = [mark.is_right for mark in marks if mark.abstain is False]
    return Figures(
        rows=len(marks),
        accuracy=fmean(are_right),
        accuracy_interval=(low, high),
        majority_accuracy=max(Counter(labels).values()) / len(marks),
        calibration_error=sum(b.rows * abs(b.accuracy - b.probability) for b in bins) / len(marks),
        automatable=fmean(probability > floor for probability in probabilities),
        automatable_in_hindsight=max(
            (share for share, risk in curve if risk <= max_error), default=0
        ),
        reliability=bins,
        risk_coverage=curve[:: -1 - len(curve) // _MAX_CURVE_POINTS][::-1],
        answered=None if marks[0].abstain is None else len(answered) / len(marks),
        answered_error=1 - fmean(answered) if answered else None,
    )


def _bin(marks: list[Mark]) -> list[Bin]:
    groups: list[list[Mark]] = [[] for _ in range(_NUM_BINS)]
    for mark in marks:
        groups[min(int(mark.probability * _NUM_BINS), _NUM_BINS - 1)].append(mark)
    return [
        Bin(
            probability=fmean(mark.probability for mark in group),
            accuracy=fmean(mark.is_right for mark in group),
            rows=len(group),
        )
        for group in filter(None, groups)
    ]


def _trace_risk(marks: list[Mark]) -> list[tuple[float, float]]:
    """At every threshold. None can part rows that are equally sure."""
    ranked = sorted(marks, key=lambda mark: -mark.probability)
    num_errors = np.cumsum([not mark.is_right for mark in ranked]).tolist()
    ends = {mark.probability: count for count, mark in enumerate(ranked, 1)}.values()
    return [(count / len(marks), num_errors[count - 1] / count) for count in ends]


def _detail(field: Field, marks: list[Mark]) -> dict[str, object]:
    show = partial(as_value, field)
    wrong = Counter((mark.label, mark.reported) for mark in marks if not mark.is_right)
    details: dict[str, object] = {
        "recalls": _list_recalls(field, marks),
        "confusions": [
            Confusion(label=show(label), answer=show(reported), rows=count)
            for (label, reported), count in wrong.most_common(_NUM_CONFUSIONS)
        ],
    }
    if field.label_counts and (total := sum(len(m.label) + len(m.reported) for m in marks)):
        details["f1"] = 2 * sum(len(mark.label & mark.reported) for mark in marks) / total
    if sets := [(m.label, m.prediction_set) for m in marks if m.prediction_set is not None]:
        details["coverage"] = fmean(label <= values for label, values in sets)
        details["set_size"] = fmean(len(values) for _, values in sets)
    return details | _compare_numbers(field, marks)


def _list_recalls(field: Field, marks: list[Mark]) -> list[Recall]:
    labelled = Counter(index for mark in marks for index in mark.label)
    found = Counter(index for mark in marks for index in mark.label & mark.reported)
    recalls = [
        Recall(value=field.values[index], rows=count, recall=found[index] / count)
        for index, count in sorted(labelled.items())
    ]
    return sorted(recalls, key=lambda own: own.recall)


def _compare_numbers(field: Field, marks: list[Mark]) -> dict[str, float]:
    numbers = {frozenset([index]): number for number, index in field.numbers}
    marks = [mark for mark in marks if mark.label in numbers]
    errors = [abs(numbers[m.reported] - numbers[m.label]) for m in marks if m.reported in numbers]
    figures = {"mean_error": fmean(errors)} if errors else {}
    expected = [mark.expected_value for mark in marks if mark.expected_value is not None]
    truths = [numbers[mark.label] for mark in marks if mark.expected_value is not None]
    if len(set(expected)) > 1 and len(set(truths)) > 1:
        figures["rank_correlation"] = float(spearmanr(expected, truths).statistic)
    return figures
