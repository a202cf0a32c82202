"""From marked answers to their figures."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from scipy.stats import binomtest, spearmanr

from decision.calibration.thresholds import count_rows_for_error, find_answer_floor
from decision.schema.field import Field
from treeserve.calibration.marks import Mark, Marks
from treeserve.calibration.report.figures import (
    Bin,
    Confusion,
    Evaluation,
    Figures,
    Recall,
    WrongAnswer,
)
from treeserve.calibration.rows.dataset import Record
from treeserve.calibration.rows.labels import as_value

_NUM_BINS, _NUM_CONFUSIONS, _MAX_CURVE_POINTS = 10, 5, 200
_MAX_TEXT_LENGTH = 300


def measure(marks: Marks, max_error: float, confidence: float) -> Evaluation:
    summarise = partial(_summarise, max_error=max_error, confidence=confidence)
    fields = {
        field.name: summarise(own, [m.label for m in own]).model_copy(update=_detail(field, own))
        for field in marks.fields
        if (own := marks.by_field[field.name])
    }
    decision = summarise(marks.decisions, marks.decision_labels) if marks.decisions else None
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


def _summarise(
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
        "recalls": [] if field.is_open else _list_recalls(field, marks),
        "confusions": [
            Confusion(label=show(label), answer=show(reported), rows=count)
            for (label, reported), count in wrong.most_common(_NUM_CONFUSIONS)
        ],
    }
    if field.is_list and (total := sum(len(m.label) + len(m.reported) for m in marks)):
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
