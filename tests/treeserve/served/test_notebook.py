"""The example notebook in a real kernel, once with its own engine and once with the server."""

import json
import shutil

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

from tests.support.schemas import ROOT
from tests.treeserve.served.conftest import KEY, LONG_WINDOW
from treeserve import Profile

SAVING = """
first_answers.to_parquet("first.parquet")
guarded.to_parquet("guarded.parquet")
report.save("report.json")

import multiprocessing
assert not multiprocessing.active_children()
"""


def execute(folder, client):
    """Gives what the cells showed."""
    folder.mkdir()
    shutil.copy(ROOT / "examples/banking.csv", folder)
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", as_version=4)
    [cell] = [own for own in notebook.cells if "parameters" in own.metadata.get("tags", [])]
    cell.source = f"client = treeserve.{client}"
    notebook.cells.append(nbformat.v4.new_code_cell(SAVING))
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    return [output for own in notebook.cells for output in own.get("outputs", [])]


def test_it_gives_the_same_results_on_a_local_client_and_on_a_server(server, tiny_model, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    model = str(tiny_model("idefics3").path)
    outputs = execute(here, f"LocalClient({model!r}, engine_args={LONG_WINDOW})")
    execute(there, f"Client({server.url!r}, api_key={KEY!r})")

    pages = [own["data"].get("text/html", "") for own in outputs if "data" in own]
    assert any("Accuracy" in page for page in pages)
    for name in ("first.parquet", "guarded.parquet"):
        local, served = (pd.read_parquet(folder / name) for folder in (here, there))
        pd.testing.assert_frame_equal(local, served, atol=2e-3)
        assert local["error"].isna().all()
        assert local.index.tolist() == [*range(280, 300)]
    assert not local["intent_abstain"].all()
    assert Profile.load(here / "profile.json").setup == Profile.load(there / "profile.json").setup
    local, served = (
        json.loads((folder / "report.json").read_text())["fields"]["intent"]
        for folder in (here, there)
    )
    for key in ("rows", "accuracy", "answered", "answered_error", "calibration_error"):
        assert local[key] == pytest.approx(served[key], abs=2e-3)
    # The model's weights are random, so the profile has learnt this from the real embedder.
    assert local["accuracy"] > 0.8
