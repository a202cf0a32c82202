"""The README's first script and command, on real weights and with no server."""

import csv
import json
import re
import subprocess
import sys

import pytest
import torch

from tests.support.command import treeserve
from tests.support.readme import DECIDE, MODEL, README, SCHEMA, SCRIPT, load_decider
from tests.support.schemas import ROOT

EXACT = {"dtype": "float32"} if torch.cuda.is_available() else {}


def run_script(folder):
    """As people write them: with no guard for `__main__`, and a client that is never closed."""
    client = f"nullcontext(treeserve.LocalClient({MODEL!r}, engine_args={EXACT}))"
    script = SCRIPT.replace("treeserve.LocalClient()", client)
    (folder / "label.py").write_text(f"from contextlib import nullcontext\n{script}")
    command = [sys.executable, folder / "label.py"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def run_command(_folder):
    return treeserve(*DECIDE, "--model", MODEL, "--engine-args", json.dumps(EXACT), cwd=ROOT)


@pytest.mark.parametrize("run", [run_script, run_command])
async def test_it_prints_only_rows_with_the_probabilities_of_transformers(run, tmp_path):
    process = run(tmp_path)
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr

    shown = list(csv.DictReader(re.search(r"```csv\n(.*?)```", README, re.S)[1].splitlines()))
    rows = list(csv.DictReader(process.stdout.splitlines()))
    assert [(list(row), row["text"]) for row in rows] == [(list(row), row["text"]) for row in shown]
    response = await load_decider()({"schema": SCHEMA, "contexts": [row["text"] for row in rows]})
    for row, result in zip(rows, response.results, strict=True):
        for name, field in result.fields.items():
            assert row[name].lower() == str(field.value).lower()
            assert float(row[f"{name}_probability"]) == pytest.approx(field.probability, abs=1e-3)
