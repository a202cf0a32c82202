"""The classifier, over a server whose embedder can learn the task."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline

from tests.support.hash_server import HashService, serving_hashes
from tests.support.hashes import HashEmbedder
from tests.support.topics import draw_rows
from treeserve import Client, InvalidRequestError
from treeserve.sklearn import Classifier

TEXTS, TEAMS = map(list, zip(*draw_rows(60), strict=True))
NEW_TEXTS, NEW_TEAMS = map(list, zip(*draw_rows(20, seed=1), strict=True))


@pytest.fixture(scope="module")
def url():
    with serving_hashes(HashService(HashEmbedder())) as url:
        yield url


@pytest.fixture(scope="module")
def fitted(url):
    return Classifier(url).fit(TEXTS, TEAMS)


def test_cross_validation_runs_and_it_learns(url):
    assert is_classifier(classifier := Classifier(url))
    assert cross_val_score(classifier, TEXTS, TEAMS, cv=2, error_score="raise").min() > 0.7


def test_the_probabilities_are_the_profiles_in_the_order_of_the_classes(url, fitted):
    assert fitted.classes_.tolist() == ["billing", "shipping", "technical"]
    with Client(url) as client:
        answers = client.decide(
            fitted.schema_, NEW_TEXTS, calibration=fitted.profile_, truncate="ends"
        )
    rows = [[own.fields["label"].probabilities[c] for c in fitted.classes_] for own in answers]
    assert fitted.predict_proba(NEW_TEXTS).tolist() == rows
    assert fitted.predict(NEW_TEXTS).tolist() == [own.value["label"] for own in answers]


def test_a_pickle_keeps_the_fit_and_a_clone_does_not(fitted):
    copy = pickle.loads(pickle.dumps(fitted))
    assert np.array_equal(copy.predict_proba(NEW_TEXTS), fitted.predict_proba(NEW_TEXTS))
    assert clone(fitted).get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(NEW_TEXTS)


@pytest.mark.parametrize("values", [(10, 9), (True, False), (1.0, 0.0), ("?", "null")])
def test_the_values_are_those_of_y(url, values):
    y, new_y = ([values[team == "billing"] for team in own] for own in (TEAMS, NEW_TEAMS))
    classifier = Classifier(url, descriptions={values[1]: "Money"}).fit(pd.Series(TEXTS), y)
    assert {type(own) for own in classifier.predict(NEW_TEXTS).tolist()} == {type(values[0])}
    assert classifier.score(NEW_TEXTS, new_y) > 0.7
    assert "Money" in str(classifier.schema_)


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_it_ends_a_pipeline_of_columns(url, output):
    frame = pd.DataFrame({"id": range(60), "subject": "Help", "body": TEXTS})
    chosen = ColumnTransformer([("text", "passthrough", ["subject", "body"])])
    pipeline = make_pipeline(chosen.set_output(transform=output), Classifier(url))
    assert pipeline.fit(frame, TEAMS).score(frame, TEAMS) > 0.7


def test_other_columns_than_the_fitted_ones_are_refused(url):
    frame = pd.DataFrame({"text": ["a", "b"], "team": ["x", "y"]})
    classifier = Classifier(url).fit(frame[["text"]], frame["team"])
    with pytest.raises(ValueError, match="unseen at fit time"):
        classifier.predict(frame)


def test_classes_that_scikit_learn_has_numbered_keep_their_names(url):
    classifier = Classifier(url, descriptions={"y": "Second", "x": "First"})
    texts, y, folds = [*"abcd"], [*"xyxy"], [([0, 1], [2, 3]), ([2, 3], [0, 1])]
    found = cross_val_predict(classifier, texts, y, cv=folds, method="predict_proba")
    assert found == pytest.approx(classifier.fit(texts, y).predict_proba(texts))


@pytest.mark.parametrize(
    ("descriptions", "warning"), [(None, "only the classes' numbers"), ({"0": "Bad"}, "has '0'")]
)
def test_classes_that_the_model_cannot_understand_are_warned_of(url, descriptions, warning):
    with pytest.warns(UserWarning, match=warning):
        Classifier(url, descriptions=descriptions).fit(["a", "b"], [0, 1])


def test_the_booleans_that_label_gives_stay_booleans(url):
    y = pd.Series([True, False], dtype="boolean")
    assert Classifier(url).fit(["a", "b"], y).predict(["a"]).dtype == bool


def test_a_few_labels_only_name_the_classes_and_every_row_is_answered(url):
    classifier = Classifier(url).fit(["a", "b", "", "d"], ["x", "x", "x", "y"])
    assert classifier.profile_ is None
    probabilities = classifier.predict_proba(["a", " ", None, "long " * 20_000])
    assert probabilities[1:3].tolist() == [[0.75, 0.25]] * 2
    assert probabilities.sum(axis=1) == pytest.approx(1)
    with pytest.raises(InvalidRequestError, match="row 1: the text has"):
        classifier.set_params(truncate=None).predict(["a", "long " * 20_000])


@pytest.mark.parametrize(
    ("options", "X", "y", "cause"),
    [
        ({}, "ab", ["x", "y"], "several texts"),
        ({}, TfidfVectorizer().fit_transform(TEXTS), TEAMS, "leave out the vectoriser"),
        ({}, ["a", "b"], ["x", "x"], "needs 2 or more"),
        ({}, ["a", "b"], [0.5, 1.5], "continuous"),
        ({}, ["a"], ["x", "y"], "inconsistent numbers"),
        ({}, ["a", "b"], ["x", float("nan")], "y has missing values"),
        ({"model": "other"}, TEXTS, TEAMS, "leave out model"),
    ],
)
def test_a_mistake_is_named(url, options, X, y, cause):
    with pytest.raises(ValueError, match=cause):
        Classifier(url, **options).fit(X, y)
