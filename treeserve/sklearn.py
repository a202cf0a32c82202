"""treeserve as a scikit-learn classifier of texts."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

import treeserve
from treeserve.calibration.fit.split import MIN_ROWS
from treeserve.environment import Device
from treeserve_client.tables.libraries import find_frame
from treeserve_client.tables.row_context import DEFAULT_COLUMN, ContextReader, ContextSpec
from treeserve_client.values import to_plain
from treeserve_client.wire.contexts import is_blank_value
from treeserve_client.wire.errors import quote_first
from treeserve_client.wire.request import Truncation

_FIELD = "label"


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The model reads each text and the classes' names, and `fit` calibrates it on the labels.

    `X` is a list of texts, or a table whose columns make a record. `question` says what is asked,
    and `descriptions` what each class means. Without a `url`, a `LocalClient` runs `model`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        question: str = "",
        descriptions: Mapping[Any, str] | None = None,
        truncate: Truncation | None = "ends",
        model: str | None = None,
        adapter: str | None = None,
        engine_args: Mapping[str, Any] | None = None,
        device: Device | None = None,
        embedder: str | None = None,
    ) -> None:
        self.url, self.question, self.descriptions = url, question, descriptions
        self.truncate, self.model, self.adapter = truncate, model, adapter
        self.engine_args, self.device, self.embedder = engine_args, device, embedder

    def fit(self, X: Any, y: Any) -> Self:
        """With fewer than 20 texts, it only learns which classes there are."""
        texts, y = _read_texts(X), _read_labels(y)
        check_consistent_length(texts, y)
        self._check_columns(X, is_fitting=True)
        self.classes_, indices, counts = np.unique(y, return_inverse=True, return_counts=True)
        self.class_prior_, self.schema_ = counts / len(y), self._write_schema()
        self.profile_: treeserve.Profile | None = None
        names = self._name_classes()
        pairs = zip(texts, indices, strict=True)
        rows = [{DEFAULT_COLUMN: text, _FIELD: names[index]} for text, index in pairs if text]
        if len(rows) >= MIN_ROWS:
            with self._connect() as client:
                # No guarantee is asked for, so every label can go into the fit.
                self.profile_ = treeserve.calibrate(
                    client, self.schema_, pa.Table.from_pylist(rows), held_out=0, **self._options
                )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`. An empty text gets their shares in `y`."""
        check_is_fitted(self, "profile_")
        self._check_columns(X, is_fitting=False)
        texts, names = _read_texts(X), self._name_classes()
        rows = [row for row, text in enumerate(texts) if text]
        options: dict[str, Any] = {**self._options, "calibration": self.profile_}
        with self._connect() as client:
            answers = client.decide(self.schema_, [texts[row] for row in rows], **options)
        probabilities = np.tile(self.class_prior_, (len(texts), 1))
        for row, answer in zip(rows, answers, strict=True):
            if answer.error:
                raise type(answer.error)(f"row {row}: {answer.error.message}")
            by_name = answer.fields[_FIELD].probabilities or {}
            probabilities[row] = [by_name[name] for name in names]
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        return tags

    def _check_columns(self, X: Any, *, is_fitting: bool) -> None:
        """A further column could show the model the label."""
        if getattr(X, "ndim", 1) == 2 or find_frame(X) is not None:
            validate_data(self, X, reset=is_fitting, skip_check_array=True)

    def _name_classes(self) -> list[str]:
        """As an answer's `probabilities` do."""
        values = (choice["value"] for choice in self.schema_[_FIELD]["choices"])
        return [value if isinstance(value, str) else json.dumps(value) for value in values]

    def _write_schema(self) -> dict[str, Any]:
        if len(self.classes_) < 2:
            raise ValueError(f"y has {len(self.classes_)} class; a classifier needs 2 or more")
        notes, values = self.descriptions or {}, self.classes_.tolist()
        # `cross_val_predict` and ensembles number the sorted classes before they call `fit`.
        is_numbered = self.classes_.dtype.kind == "i" and values == list(range(len(values)))
        if is_numbered and len(notes) == len(values) and notes.keys().isdisjoint(values):
            values = sorted(notes)
        if unknown := [key for key in notes if key not in values]:
            warnings.warn(f"descriptions has {quote_first(unknown)}, which y lacks", stacklevel=3)
        elif is_numbered and not (notes or self.question):
            warnings.warn(
                "the model sees only the classes' numbers; give descriptions", stacklevel=3
            )
        choices = [{"value": to_plain(own), "description": notes.get(own, "")} for own in values]
        return {_FIELD: {"choices": choices, "description": self.question}}

    @property
    def _options(self) -> dict[str, Any]:
        return {"truncate": self.truncate, "model": self.adapter}

    @contextmanager
    def _connect(self) -> Iterator[treeserve.Client]:
        """The estimator holds no client, so that it can be cloned and pickled."""
        local = {key: getattr(self, key) for key in ("model", "engine_args", "device", "embedder")}
        if not self.url:
            yield _share_client(json.dumps(local | {"adapter": self.adapter}, default=str))
            return
        if not isinstance(self.url, str):
            raise TypeError(f"url must be a string, but is of type {type(self.url).__name__}")
        if given := [key for key, value in local.items() if value]:
            raise ValueError(f"a server has its own models; leave out {given[0]}, or url")
        with treeserve.Client(self.url) as client:
            yield client


@lru_cache(maxsize=1)
def _share_client(settings: str) -> treeserve.Client:
    """Cross-validation makes a clone for each fold, and they are all to use one engine."""
    return treeserve.LocalClient(**json.loads(settings))


def _read_labels(y: Any) -> np.ndarray:
    if any(to_plain(label) is None for label in np.asarray(y, dtype=object).flat):
        raise ValueError("y has missing values; leave those rows out")
    # As Python's own values, or pandas' nullable booleans would become numbers.
    labels: np.ndarray = column_or_1d(y.tolist() if hasattr(y, "tolist") else y, warn=True)
    check_classification_targets(labels)
    return labels


def _read_texts(X: Any) -> list[str]:
    """What `label` would read of all the columns. A blank row gives an empty text."""
    if isinstance(X, str | bytes | Mapping):
        raise ValueError(f"X must be several texts, but is of type {type(X).__name__}")
    if hasattr(X, "toarray"):
        raise ValueError("X must be texts, but is a sparse matrix; leave out the vectoriser")
    if (frame := find_frame(X)) is not None:
        names, rows = frame.columns, frame.read_rows(frame.columns)
    elif getattr(X, "ndim", 1) == 2:
        names = [f"column {number}" for number in range(1, X.shape[1] + 1)]
        rows = (dict(zip(names, row, strict=True)) for row in X)
    else:
        names, rows = [DEFAULT_COLUMN], ({DEFAULT_COLUMN: item} for item in X)
    reader, texts = ContextReader(ContextSpec(names), names), []
    for number, cells in enumerate(rows):
        text = "" if is_blank_value(to_plain(cells)) else reader.read(cells)
        if not isinstance(text, str):
            cause = text.message if isinstance(text, Exception) else "it has an image"
            raise ValueError(f"row {number} of X is no text: {cause}")
        texts.append(text)
    return texts
