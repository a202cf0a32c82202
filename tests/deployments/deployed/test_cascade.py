import json
import os

import pytest

from tests.support.cluster import API_KEY, SCHEMA, make_contexts, probabilities
from tests.support.command import treeserve

CONTEXTS = make_contexts(24, seed=1, max_words=5)


def list_roles(response):
    return [result["answered_by"] for result in response["results"]]


def test_a_calibrated_cascade_shares_the_rows_between_both_models(app, tmp_path):
    # With one field, tiny models agree often enough.
    schema = {"kind": SCHEMA["kind"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    (tmp_path / "in.txt").write_text("\n".join(make_contexts(120, max_words=5)))
    arguments = "calibrate schema.json in.txt -o profile.json --agreement 0.6 --url"
    env = os.environ | {"TREESERVE_API_KEY": API_KEY}
    process = treeserve(*arguments.split(), app.http.base_url, cwd=tmp_path, env=env)
    assert process.returncode == 0, process.stderr

    keys = {"schema": schema, "calibration": json.loads((tmp_path / "profile.json").read_text())}
    alone, cascaded = (app.decide(CONTEXTS, **keys, cascade=on) for on in (False, True))
    pairs = zip(alone["results"], cascaded["results"], strict=True)
    assert sum(a["decision"] == b["decision"] for a, b in pairs) >= 0.5 * len(CONTEXTS)
    assert "draft" in list_roles(cascaded)


def test_a_threshold_parts_the_contexts_and_each_result_names_its_model(app, tiny_drafter):
    keys = {"schema": {"kind": SCHEMA["kind"]}, "permutations": 2}
    drafts, targets = (app.decide(CONTEXTS, **keys, cascade=floor) for floor in (0.0, 1.0))
    assert {result["model"] for result in drafts["results"]} == {tiny_drafter.path}
    assert {result["model"] for result in targets["results"]} == {"tiny"}
    assert probabilities(targets) == pytest.approx(
        probabilities(app.decide(CONTEXTS, **keys)), abs=1e-4
    )

    sureness = [result["fields"]["kind"]["probability"] for result in drafts["results"]]
    threshold = sum(sorted(sureness)[11:13]) / 2
    roles = list_roles(app.decide(CONTEXTS, **keys, cascade=threshold))
    assert roles == ["draft" if own > threshold else "target" for own in sureness]
