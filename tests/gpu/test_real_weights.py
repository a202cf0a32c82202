"""The README's commands with SmolLM2-135M, against `transformers`."""

import asyncio
import csv
import json
import os
import re

import httpx
import pytest
import torch

from deployments.formats.systemone import answer_system_one
from tests.support.cards import choose_backend
from tests.support.command import treeserve
from tests.support.engines import SHARING
from tests.support.readme import DECIDE, MODEL, README, SCHEMA, load_decider
from tests.support.rounding import assert_within_rounding
from tests.support.schemas import ROOT
from tests.support.servers import free_port, started

pytestmark = pytest.mark.parametrize("version", [2, 3])
NUM_CLIENTS, NUM_ROUNDS = 64, 8
NUM_VARIANTS = 8
TOPICS = [
    "a refund",
    "a parcel",
    "a password",
    "an invoice",
    "a crash",
    "a card",
    "a fee",
    "a gift",
]
QUESTIONS = {
    topic: {"type": "noul", "instructions": f"Does the customer write about {topic}?"}
    for topic in TOPICS
}


def choose_flags(version):
    args = SHARING | choose_backend(f"FLASH_ATTN{version}")
    return ["--model", MODEL, "--engine-args", json.dumps(args)]


def assert_ran_as_meant(log, version):
    assert f"Using FlashAttention version {version}" in log
    assert re.search(r"torch.compile .*took", log)
    assert "Scoring with a request per branch" not in log


async def replay(read):
    """What `read` makes of a decider in float32, and of one in bfloat16."""
    return [await read(load_decider(dtype)) for dtype in (torch.float32, torch.bfloat16)]


def list_probabilities(response):
    fields = [field for result in response["results"] for field in result["fields"].values()]
    return [own for field in fields for own in field["probabilities"].values()]


def make_body(number):
    """Short, and each of its own length."""
    state = f"Ticket {number}: I need help with {TOPICS[number % 8]}." + " Please." * (number % 23)
    return {"state": state, "questions": QUESTIONS}


def list_answers(replies):
    return [answer["noul"] for reply in replies for answer in reply["answers"].values()]


async def flood(url):
    """Gives every reply, in the order of the bodies' numbers."""
    limits = httpx.Limits(max_connections=NUM_CLIENTS)
    async with httpx.AsyncClient(base_url=url, timeout=120, limits=limits) as http:

        async def run_client(first):
            bodies = [make_body(first + n) for n in range(NUM_ROUNDS)]
            responses = [await http.post("/v1/systemone", json=body) for body in bodies]
            return [response.raise_for_status().json() for response in responses]

        batches = await asyncio.gather(*(run_client(n * NUM_ROUNDS) for n in range(NUM_CLIENTS)))
    return [reply for batch in batches for reply in batch]


async def test_serve_agrees_with_transformers_and_loses_nothing_in_a_flood(tmp_path, version):
    example = json.loads((ROOT / re.search(r"curl .* -d @(\S+)", README)[1]).read_text())
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = ["treeserve", "serve", "--verbose", "--port", str(port), *choose_flags(version)]
    with started(command, tmp_path, "treeserve is ready"):
        async with httpx.AsyncClient(base_url=url, timeout=120) as http:
            response = (await http.post("/v1/decision", json=example)).raise_for_status().json()
            flooded = await flood(url)
            bodies = [make_body(n) for n in range(len(flooded))]
            alone = [(await http.post("/v1/systemone", json=body)).json() for body in bodies[::5]]
    log = (tmp_path / "output.log").read_text()
    assert_ran_as_meant(log, version)
    assert "A replica died" not in log

    async def read(decide):
        replies = [await answer_system_one(body, decide) for body in bodies[::37]]
        return list_probabilities((await decide(example)).model_dump()) + list_answers(replies)

    exact, rounded = await replay(read)
    found = list_probabilities(response) + list_answers(flooded[::37])
    assert_within_rounding(found, exact, rounded)
    rounding = max(abs(a - b) for a, b in zip(exact, rounded, strict=True))
    assert list_answers(flooded[::5]) == pytest.approx(list_answers(alone), abs=3 * rounding)


async def test_decide_agrees_with_transformers(version):
    environment = os.environ | {"VLLM_LOGGING_LEVEL": "INFO"}
    process = treeserve(*DECIDE, *choose_flags(version), cwd=ROOT, env=environment)
    assert process.returncode == 0, process.stderr
    assert_ran_as_meant(process.stderr, version)
    rows = list(csv.DictReader(process.stdout.splitlines()))

    # Three rows say little of how large rounding can be, so variants of them follow.
    texts = [row["text"] + " Thanks." * n for n in range(NUM_VARIANTS) for row in rows]

    async def read(decide):
        response = await decide({"schema": SCHEMA, "contexts": texts})
        return [
            field.probabilities[row[name]]
            for row, result in zip(rows * NUM_VARIANTS, response.results, strict=True)
            for name, field in result.fields.items()
        ]

    found = [float(row[f"{name}_probability"]) for row in rows for name in SCHEMA]
    assert_within_rounding(found, *await replay(read))
