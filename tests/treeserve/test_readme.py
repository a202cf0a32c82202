"""The README's first command, on real weights and with no server."""

import csv
import re

import pytest
import torch

from tests.support.command import treeserve
from tests.support.readme import DECIDE, MODEL, README, SCHEMA, load_decider
from tests.support.schemas import ROOT


async def test_it_prints_only_rows_with_the_probabilities_of_transformers():
    exact = ["--engine-args", '{"dtype": "float32"}'] if torch.cuda.is_available() else []
    process = treeserve(*DECIDE, "--model", MODEL, *exact, cwd=ROOT)
    assert process.returncode == 0, process.stderr

    shown = list(csv.DictReader(re.search(r"```csv\n(.*?)```", README, re.S)[1].splitlines()))
    rows = list(csv.DictReader(process.stdout.splitlines()))
    assert [(list(row), row["text"]) for row in rows] == [(list(row), row["text"]) for row in shown]
    response = await load_decider()({"schema": SCHEMA, "contexts": [row["text"] for row in rows]})
    for row, result in zip(rows, response.results, strict=True):
        for name, field in result.fields.items():
            assert row[name] == str(field.value).lower()
            assert float(row[f"{name}_probability"]) == pytest.approx(field.probability, abs=1e-3)
