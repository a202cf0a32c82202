"""The README's first script and command."""

import asyncio
import csv
import re
import subprocess
import sys

import pytest

from tests.support.command import treeserve
from tests.support.hash_server import serving_hashes
from tests.support.readme import DECIDE, MODEL, README, SCHEMA, SCRIPT, load_decider
from tests.support.schemas import ROOT

SHOWN = list(csv.DictReader(re.search(r"```csv\n(.*?)```", README, re.S)[1].splitlines()))


def read_rows(process):
    """All that it printed, which must have the README's columns and texts."""
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
    rows = list(csv.DictReader(process.stdout.splitlines()))
    assert [(list(row), row["text"]) for row in rows] == [(list(row), row["text"]) for row in SHOWN]
    return rows


def test_the_script_prints_the_probabilities_of_transformers(tmp_path):
    """As people write them: with no guard for `__main__`, and a client that is never closed."""
    exact = {"dtype": "float32"}
    client = f"nullcontext(treeserve.LocalClient({MODEL!r}, engine_args={exact}))"
    script = SCRIPT.replace("treeserve.LocalClient()", client)
    (tmp_path / "label.py").write_text(f"from contextlib import nullcontext\n{script}")
    command = [sys.executable, tmp_path / "label.py"]
    rows = read_rows(subprocess.run(command, cwd=ROOT, capture_output=True, text=True))

    request = {"schema": SCHEMA, "contexts": [row["text"] for row in rows]}
    response = asyncio.run(load_decider()(request))
    for row, result in zip(rows, response.results, strict=True):
        for name, field in result.fields.items():
            assert row[name] == str(field.value)
            assert float(row[f"{name}_probability"]) == pytest.approx(field.probability, abs=1e-3)


def test_the_command_prints_the_same_columns():
    with serving_hashes() as url:
        rows = read_rows(treeserve(*DECIDE, "--url", url, cwd=ROOT))
    assert [row["error"] for row in rows] == [""] * len(SHOWN)
