"""Which model runs when none is named. Hashes stand in for the two engines."""

import asyncio
import csv
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest

import treeserve
from decision.scoring.executor import LocalExecutor
from tests.support.hashes import HashScorer
from tests.support.scorer import make_model
from tests.support.topics import SCHEMA, draw_rows, write_rows
from treepass.config import cards
from treepass.config.memory import measure_free_memory
from treeserve import InvalidRequestError, LocalClient
from treeserve.commands.cli import main
from treeserve.files.output import Output
from treeserve.local import default_model
from treeserve.local.default_model import DEFAULT_MODEL, SMALL_MODEL, choose_model
from treeserve.local.target import LocalTarget
from treeserve.local.targets import Targets
from treeserve.serve.config import load_config

ROWS = pd.DataFrame(draw_rows(30), columns=["text", "team"])


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def machine(memory, card_sizes=(), container="max"):
        sizes = SimpleNamespace(total=memory * 2**30, available=memory * 2**29)
        for module in (cards, default_model):
            monkeypatch.setattr(module, "measure_cards", lambda: [n * 2**30 for n in card_sizes])
        monkeypatch.setattr("psutil.virtual_memory", lambda: sizes)
        (tmp_path / "limit").write_text(f"{container}\n")
        monkeypatch.setattr("treepass.config.memory._CONTAINER_LIMITS", [tmp_path / "limit"])

    return machine


@pytest.fixture
def events(machine, monkeypatch, tmp_path):
    """Each start and stop of an engine, on a machine that the default model fits."""
    events = []

    async def start(target):
        events.append(("start", target.name))
        target._executor = LocalExecutor(
            replace(make_model(target.name), adapters={}), HashScorer()
        )
        return SimpleNamespace(is_dead=False, shutdown=lambda: events.append(("stop", target.name)))

    machine(32)
    monkeypatch.setattr(LocalTarget, "_start", start)
    monkeypatch.setattr(LocalTarget, "find_fingerprint", lambda target: target.name)
    monkeypatch.setenv("TREESERVE_CACHE_DIR", str(tmp_path / "cache"))
    return events


@pytest.mark.parametrize(
    ("sizes", "device", "expected"),
    [
        ((15.3,), None, DEFAULT_MODEL),
        ((12,), None, SMALL_MODEL),
        ((64, (), 8 * 2**30), None, SMALL_MODEL),
        ((8, [12]), None, DEFAULT_MODEL),
        ((64, [8]), None, SMALL_MODEL),
        ((64, [8]), "cpu", DEFAULT_MODEL),
    ],
)
def test_the_better_model_runs_where_it_fits(machine, sizes, device, expected):
    machine(*sizes)
    assert choose_model(device) == expected


def test_a_container_has_less_room_than_its_host(machine):
    machine(64)
    assert measure_free_memory() == 32 * 2**30
    machine(64, container=16 * 2**30)
    assert measure_free_memory() < 16 * 2**30


@pytest.mark.parametrize(
    ("sizes", "model", "has_drafter"),
    [((32,), DEFAULT_MODEL, False), ((12,), SMALL_MODEL, True), ((32, [8]), SMALL_MODEL, False)],
)
def test_the_default_server_drafts_only_for_the_small_model(machine, sizes, model, has_drafter):
    machine(*sizes)
    args = load_config().applications[0].args
    assert (args["target"]["model"], "draft" in args) == (model, has_drafter)
    assert ("chat_template_kwargs" in args["target"]) == (model == DEFAULT_MODEL)


def test_a_profile_of_the_other_default_selects_it_unless_a_model_is_named(events):
    with LocalClient(SMALL_MODEL) as client:
        profile = treeserve.calibrate(client, SCHEMA, ROWS, embedder=False, cache=False)
    events.clear()
    with LocalClient() as client:
        assert treeserve.evaluate(client, SCHEMA, ROWS, calibration=profile).model == SMALL_MODEL
        client.decide(SCHEMA, ["a"], calibration=profile)
        client.decide(SCHEMA, ["a"])
    assert events == [(e, m) for m in (SMALL_MODEL, DEFAULT_MODEL) for e in ("start", "stop")]
    with LocalClient(DEFAULT_MODEL) as client, pytest.raises(InvalidRequestError, match="SmolLM2"):
        client.decide(SCHEMA, ["a"], calibration=profile)


@pytest.mark.parametrize("has_weights", [True, False])
def test_an_unfinished_output_keeps_its_model(events, monkeypatch, tmp_path, has_weights):
    def decide(*flags):
        command = ["treeserve", "decide", "schema.json", "rows.csv", "-o", "out.csv", *flags]
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code or 0

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    write_rows(tmp_path / "rows.csv", draw_rows(5))
    with monkeypatch.context() as changes:
        changes.setattr(Output, "end", interrupt)
        assert decide("--model", SMALL_MODEL) == 130
    if not has_weights:  # as the release wrote them
        resume = tmp_path / "out.csv.resume"
        resume.write_text(json.dumps(json.loads(resume.read_text()) | {"weights": {}}))
    assert decide() == 0
    assert {model for _, model in events} == {SMALL_MODEL}
    assert len([*csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]) == 5


async def test_a_model_is_not_stopped_under_its_requests(events):
    targets = Targets([LocalTarget(name, {}) for name in "ab"])

    async def use(name):
        async with targets.use(name) as target:
            await target.get_model()
            await asyncio.sleep(0.01)
            events.append(("answer", name))

    await asyncio.gather(*map(use, "aab"))
    assert [" ".join(event) for event in events] == [
        "start a",
        "answer a",
        "answer a",
        "stop a",
        "start b",
        "answer b",
    ]
