"""The commands with no server: a real embedder, and a real engine only where a row needs it."""

import csv
import json
import os
import shutil

import pytest

from tests.support.command import treeserve
from tests.support.servers import SMALL_ENGINE
from tests.support.topics import SCHEMA, draw_rows, write_rows


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    shutil.copytree(tiny_model("qwen3").path, folder / "model")
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    write_rows(folder / "rows.csv", draw_rows(60))
    return folder


@pytest.fixture(scope="module")
def run(folder):
    def run(arguments, status=0, has_engine=False):
        """Without an engine, vLLM cannot even be imported."""
        command, *rest = arguments.split()
        options = ["--model", "model", "--engine-args", json.dumps(SMALL_ENGINE)]
        env = os.environ | ({} if has_engine else {"PYTHONPATH": str(folder / "blocked")})
        process = treeserve(command, "schema.json", *rest, *options, cwd=folder, env=env)
        assert process.returncode == status, process.stderr
        return process

    (folder / "blocked").mkdir()
    (folder / "blocked/vllm.py").write_text("raise ImportError('no engine here')")
    run("calibrate rows.csv -o profile.json --agreement 0.8", has_engine=True)
    return run


def test_cached_rows_need_no_engine_until_the_weights_change(run, folder):
    assert "Accuracy" in run("evaluate rows.csv").stdout
    config = folder / "model/config.json"
    config.write_text((original := config.read_text()) + " ")
    assert "cannot start model: no engine here" in run("evaluate rows.csv", status=2).stderr
    config.write_text(original)


def test_the_target_starts_only_when_a_row_needs_it(run, folder):
    """The tiny model knows nothing, so the profile is edited to use it all the same."""
    profile = json.loads((folder / "profile.json").read_text())
    profile["refit"]["target"]["corrections"]["team"] |= {"method": "both", "scale": 0.1}
    profile["refit"]["cascade"]["threshold"] = 0.8
    (folder / "both.json").write_text(json.dumps(profile))
    write_rows(folder / "easy.csv", easy := draw_rows(5, seed=1))
    write_rows(folder / "hard.csv", [*easy, ("refund crash parcel invoice login courier", "")])

    def decide(name, **keys):
        process = run(f"decide {name} --calibration both.json --cascade", **keys)
        return list(csv.DictReader(process.stdout.splitlines()))

    assert [row["predicted_team"] for row in decide("easy.csv")] == [team for _, team in easy]
    models = [row["model"] for row in decide("hard.csv", has_engine=True)]
    assert models == ["sentence-transformers/all-MiniLM-L6-v2"] * 5 + ["model"]


def test_an_embedder_that_was_asked_for_must_load(run, folder):
    (folder / "empty").mkdir()
    process = run("calibrate rows.csv -o other.json --embedder empty", status=2)
    assert "cannot start the embedder empty" in process.stderr
