"""A made-up model with known faults, and profiles for any schema."""

from pathlib import Path

import numpy as np
from scipy.special import softmax

from decision.answers.fields import VariableScores
from decision.calibration.compatibility import describe_setup
from decision.schema.parse import parse_schema, read_fields
from decision.scoring.compiler import settle
from tests.support.scorer import make_model
from treeserve.calibration.fit.calibrator import Calibrator
from treeserve.calibration.fit.names import list_name_texts
from treeserve.calibration.fit.split import Split
from treeserve.calibration.rows.dataset import Record
from treeserve.calibration.rows.labels import Labels
from treeserve.calibration.scoring.scores import Embedded, Scored
from treeserve_client.wire.profile import Profile, Weights
from treeserve_client.wire.request import Task

SCHEMA = {
    "team": {"type": "enum", "choices": ["billing", "technical", "shipping", "legal"]},
    "urgent": {"type": "boolean"},
    "tags": {"type": "enum", "multi": True, "choices": ["card", "app"]},
}
FIELDS = parse_schema(SCHEMA)
UNLABELLED = Labels({}, False)
# Users have files like this one. It must never be edited or made again.
VERSION_1 = Path(__file__).with_name("profile-v1.json")


def draw_labels(num_rows, seed):
    rng = np.random.default_rng(seed)

    def draw(field):
        size = len(field.values)
        indices = np.flatnonzero(rng.random(size) < 0.5) if field.label_counts else None
        return frozenset([rng.integers(size)] if indices is None else indices.tolist())

    return [Labels({f.name: draw(f) for f in FIELDS}, True) for _ in range(num_rows)]


def score(labels, seed, skill=2.5, name="hash"):
    """As a model that is too sure, and favours each variable's first value."""
    rng = np.random.default_rng([seed, 1])

    def draw(truth, size):
        logits = 5 * (skill * np.eye(size)[truth] + rng.standard_normal(size) + 2 * np.eye(size)[0])
        return VariableScores(softmax(logits).tolist(), None, 0)

    def read(row):
        return {
            variable.id: draw(
                int(n not in label) if f.label_counts else min(label), len(variable.texts)
            )
            for f, label in zip(FIELDS, row.by_field.values(), strict=True)
            for n, variable in enumerate(f.variables)
        }

    return Scored(make_model(name).weights, dict(enumerate(map(read, labels))))


def embed(labels, seed, skill=2.5):
    """As an embedder that gives each value a direction, which is also that of its name."""
    axes = [(f.name, n) for f in FIELDS for n in range(len(f.values))]
    truths = np.array([[n in row.by_field[name] for name, n in axes] for row in labels])
    vectors = skill * truths + np.random.default_rng([seed, 2]).standard_normal(truths.shape)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    texts = ["billing", "technical", "shipping", "legal", "urgent", None, "card", "app"]
    names = dict(zip(texts, np.eye(len(axes)), strict=True))
    assert set(list_name_texts(FIELDS)) <= names.keys()
    return Embedded(Weights(model="axes", revision="1"), len(axes), dict(enumerate(vectors)), names)


def make_records(labels, suggested=()):
    return {n: Record(f"line {n}", n, str(n), own, n in suggested) for n, own in enumerate(labels)}


def make_setup(schema=SCHEMA, **keys):
    request = Task(schema=schema, **{"prompt_version": 1} | keys)
    return describe_setup(settle(request), read_fields(request))


def make_profile(target, cascade=None, schema=SCHEMA, **keys):
    return Profile(setup=make_setup(schema, **keys), data_digest="", target=target, cascade=cascade)


def calibrate(labels, scored, embedded=None, goal=None, held_out=0.5, suggested=()):
    """A profile, and its trials."""
    calibrator = Calibrator(
        FIELDS, make_setup(), make_records(labels, suggested), scored, embedded, goal
    )
    return run_calibrator(calibrator, held_out)


def run_calibrator(calibrator, held_out):
    records = {n: calibrator.records[n] for n in calibrator.target.rows}
    promise = calibrator.goal[:2] if calibrator.goal else ()
    split = Split.for_profile(records, len(calibrator.fields), held_out, *promise)
    return calibrator.calibrate(split, "")
