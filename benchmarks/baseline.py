"""What someone with labels would do without treeserve: logistic regression on an embedder.

It gets every help that our profiles get from the schema, and its penalty is cross-validated.
"""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

from benchmarks.marking import Answer
from benchmarks.tasks import Row, Task
from decision.schema.field import Field
from treeserve import Client
from treeserve.calibration.fit.names import Names, arrange_names, list_name_texts
from treeserve.calibration.scoring.embedding import embed_rows

_INVERSE_PENALTIES = (1, 10, 100, 1000)


def answer_with_embedder(
    client: Client, task: Task, labelled: list[Row], texts: list[str]
) -> list[Answer] | None:
    """With no labels, the nearest name. None if a field then has no two names to choose from."""
    all_texts = [*list_name_texts(task.fields), *(row.text for row in labelled), *texts]
    vectors = client.call(embed_rows, client.backend, {}, all_texts).names
    new = np.array([vectors[text] for text in texts])
    known = np.array([vectors[row.text] for row in labelled]).reshape(-1, new.shape[1])
    columns = {}
    for field in task.fields:
        names = arrange_names(field, vectors, new.shape[1])
        if not labelled and (field.label_counts or len(set(names[0].labels)) < 2):
            return None
        truths = _list_truths(field, labelled)
        chosen = [_classify(own, known, t, new) for own, t in zip(names, truths, strict=True)]
        columns[field.name] = [_as_value(field, row) for row in zip(*chosen, strict=True)]
    return [{"values": {name: own[n] for name, own in columns.items()}} for n in range(len(texts))]


def _list_truths(field: Field, rows: list[Row]) -> list[np.ndarray]:
    """For each variable."""
    values = [row.truth[field.name] for row in rows]
    if field.label_counts:
        return [np.array([label not in own for own in values], int) for label in field.values]
    return [np.array([field.find(value) for value in values], int)]


def _as_value(field: Field, chosen: tuple[int, ...]) -> object:
    if field.label_counts:
        return [label for label, is_out in zip(field.values, chosen, strict=True) if not is_out]
    return field.values[chosen[0]]


def _classify(names: Names, known: np.ndarray, labels: np.ndarray, new: np.ndarray) -> np.ndarray:
    if not len(labels):
        return names.labels[(new @ names.vectors.T).argmax(1)]

    def fit(inverse_penalty: float, rows: np.ndarray) -> LogisticRegression:
        vectors = np.vstack([known[rows], names.vectors])
        classifier = LogisticRegression(C=inverse_penalty, max_iter=1000)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return classifier.fit(vectors, np.append(labels[rows], names.labels))

    def validate(inverse_penalty: float) -> float:
        folds = KFold(5).split(known)
        return sum(fit(inverse_penalty, a).score(known[b], labels[b]) for a, b in folds)

    return fit(max(_INVERSE_PENALTIES, key=validate), np.arange(len(labels))).predict(new)
