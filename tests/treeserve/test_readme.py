"""The README's first command, on real weights and with no server."""

import csv
import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from decision import DecisionRequest
from decision.pipeline import decide
from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor
from decision.scoring.model import Model
from tests.support.command import treeserve
from tests.support.hashes import HashScorer
from tests.support.models import next_logprobs
from tests.support.schemas import ROOT
from treewire.profile import Weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = (ROOT / "README.md").read_text()


async def decide_with_transformers(schema, texts):
    module, scorer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), HashScorer()
    scorer.next_logprobs = lambda tokens: next_logprobs(module, tokens)
    spec = TokenizerSpec.of(AutoTokenizer.from_pretrained(MODEL), scorer.max_tokens)
    model = Model(MODEL, Weights(model=MODEL, revision="main"), Compiler(spec))
    request = DecisionRequest(schema=schema, contexts=texts)
    return (await decide(request, LocalExecutor(model, scorer))).results


async def test_it_prints_only_rows_with_the_probabilities_of_transformers():
    arguments = re.search(r"uv run treeserve (decide .*)", README)[1].split()
    exact = ["--engine-args", '{"dtype": "float32"}'] if torch.cuda.is_available() else []
    process = treeserve(*arguments, "--model", MODEL, *exact, cwd=ROOT)
    assert process.returncode == 0, process.stderr

    shown = list(csv.DictReader(re.search(r"```csv\n(.*?)```", README, re.S)[1].splitlines()))
    rows = list(csv.DictReader(process.stdout.splitlines()))
    assert [(list(row), row["text"]) for row in rows] == [(list(row), row["text"]) for row in shown]
    schema = json.loads((ROOT / arguments[1]).read_text())
    results = await decide_with_transformers(schema, [row["text"] for row in rows])
    for row, result in zip(rows, results, strict=True):
        for name, field in result.fields.items():
            assert row[name] == str(field.value).lower()
            assert float(row[f"{name}_probability"]) == pytest.approx(field.probability, abs=1e-3)
