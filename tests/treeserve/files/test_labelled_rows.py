"""`evaluate`, `calibrate`, `suggest` and `--examples` read rows as `decide` does."""

import errno
import io
import json
import os
import sys

import pandas as pd
import pytest

from tests.support.topics import draw_rows

TEAMS = {"billing": "billing", "technical": "technical", "shipping": None}
FRAME = pd.DataFrame(
    {"subject": "-urgent", "body": text, "team": TEAMS[team], "stars": [1, 2, None][n % 3]}
    for n, (text, team) in enumerate(draw_rows(40))
)
RECORD = "--column subject --column body"


def test_every_format_gives_the_same_figures_from_the_same_cache(run, service, folder):
    FRAME.to_csv("in.csv"), FRAME.to_parquet("in.parquet"), FRAME.to_excel("in.xlsx")
    FRAME[:9].to_json("a.json"), FRAME[9:].to_csv("b.csv.gz")
    figures = []
    for names in ["in.csv", "in.parquet", "in.xlsx", "a.json b.csv.gz"]:
        printed = run(f"evaluate schema.json {names} {RECORD} --json out.json").out
        assert bool(service.contexts) == (names == "in.csv")
        figures.append(json.loads((folder / "out.json").read_text())["fields"])
    assert figures == figures[:1] * 4
    assert " of b.csv.gz, " in printed


def test_examples_are_records_too_and_have_no_limit(run, service):
    FRAME.dropna()[:3].to_parquet("shown.parquet"), FRAME.to_csv("in.csv")
    run(f"decide schema.json in.csv {RECORD} --examples shown.parquet --limit 1")
    [request] = service.requests
    expected = [f"subject: -urgent\nbody: {body}" for body in FRAME.dropna().body[:3]]
    assert [example.context for example in request.examples] == expected


def test_a_suggested_record_is_known_again_though_it_was_escaped(run, folder):
    FRAME[["subject", "body"]][:6].to_parquet("pool.parquet")
    run(f"suggest schema.json pool.parquet {RECORD} -n 3 -o first.csv")
    first = folder / "first.csv"
    first.write_text(first.read_text().replace("?,?", "billing,1"))
    assert "'-urgent" in first.read_text()
    run(f"suggest schema.json pool.parquet first.csv {RECORD} -o rest.json")
    bodies = [*pd.read_csv(first).body, *pd.read_json("rest.json").body]
    assert sorted(bodies) == sorted(FRAME.body[:6])


def test_suggest_writes_only_what_calibrate_can_read_back(run, folder):
    (folder / "in.json").write_text('[{"text": {"subject": "a"}}]')
    assert "write .jsonl" in run("suggest schema.json in.json -o out.csv", status=2).err
    assert "a text format" in run("suggest schema.json in.json -o out.parquet", status=2).err


def test_an_adapter_has_its_own_scores_and_must_exist(run, service):
    FRAME.to_csv("in.csv")
    for flags, is_scored in [("", True), ("--adapter legal", True), ("--adapter legal", False)]:
        run(f"evaluate schema.json in.csv {RECORD} {flags}")
        assert bool(service.contexts) == is_scored
    run(f"decide schema.json in.csv {RECORD} --adapter legal")
    assert {request.model for request in service.requests} == {"legal"}
    for command in ["decide", "evaluate", "calibrate -o out.json"]:
        said = run(f"{command} schema.json in.csv {RECORD} --adapter legl", status=2).err
        assert "no adapter is named 'legl'" in said


def test_a_workers_adapter_answers_the_lines_that_name_none(run, service, monkeypatch):
    request = {"schema": {"urgent": {"type": "boolean"}}, "contexts": ["a"]}
    lines = "\n".join(map(json.dumps, [request, request | {"model": "medical"}]))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    run("decide --worker --adapter legal")
    assert [request.model for request in service.requests] == ["legal", "medical"]


def test_repeated_columns_are_one_list_of_labels(run, service, folder):
    schema = {"labels": {"multi": True, "choices": ["bug", "ui", "api"]}}
    (folder / "schema.json").write_text(json.dumps(schema))
    cells = {"bug,ui": ["bug", "ui"], ",api": ["api"], "ui,": ["ui"], "[],": [], "?,": None}
    rows = [(f"Issue {n}", *pair) for n, pair in enumerate([*cells.items()] * 5)]
    lines = ["text,Labels,Labels", *(f"{text},{written}" for text, written, _ in rows)]
    (folder / "jira.csv").write_text("\n".join(lines))
    pd.DataFrame({"text": text, "labels": own} for text, _, own in rows).to_json("clean.json")
    made = []
    for name in ["jira.csv", "clean.json"]:
        run(f"evaluate schema.json {name} --json out.json")
        run(f"calibrate schema.json {name} -o profile.json")
        figures, profile = (
            json.loads((folder / f"{n}.json").read_text()) for n in ("out", "profile")
        )
        made.append((figures["fields"], profile["target"]))
    assert made[0] == made[1]

    (folder / "shown.csv").write_text("\n".join(lines[:3]))
    run("decide schema.json clean.json --examples shown.csv --limit 1")
    shown = [example.decision["labels"] for example in service.requests[0].examples]
    assert shown == [["bug", "ui"], ["api"]]


def test_a_broken_line_is_a_failed_row(run, folder):
    lines = [
        '{"text": "a", "stars": 1}',
        '{"text": "b", "stars": 2',
        '{"text": "c"}',
        '{"text": ""}',
    ]
    (folder / "in.jsonl").write_text("\n".join(lines))
    said = run("evaluate schema.json in.jsonl --json out.json", status=1).err
    assert "line 2 is left out: the row is not a JSON object" in said
    figures = json.loads((folder / "out.json").read_text())
    assert (figures["failed_rows"], figures["unlabelled_rows"]) == (1, 2)


def test_the_reports_have_the_terminals_warnings(run, folder):
    FRAME.assign(text=[*FRAME.body[:-1], ""]).fillna({"team": "billing"}).to_csv("in.csv")
    run("calibrate schema.json in.csv -o profile.json", status=1)
    options = "--calibration profile.json --json out.json --html out.html"
    said = run(f"evaluate schema.json in.csv {options}", status=1).err
    warnings = json.loads((folder / "out.json").read_text())["warnings"]
    assert warnings == [
        "the profile was made from these rows, so the figures flatter it",
        "line 41 is left out: the text is empty",
    ]
    assert all(own in said and own in (folder / "out.html").read_text() for own in warnings)


@pytest.mark.parametrize(
    "command", ["calibrate -o", "evaluate --json", "evaluate --html", "suggest --overwrite -o"]
)
def test_an_old_file_stays_when_the_disk_is_full(run, folder, monkeypatch, command):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    FRAME.to_csv("in.csv"), (folder / "old.json").write_text("old")
    monkeypatch.setattr(os, "fsync", refuse)
    run(f"{command} old.json schema.json in.csv {RECORD}", status=2, cause="No space left")
    assert (folder / "old.json").read_text() == "old"
    assert not [*folder.glob(".*.new")]


def test_a_text_too_long_for_the_embedder_fails_unless_it_is_cut(run, monkeypatch):
    monkeypatch.setattr("decision.embedding.MAX_EMBEDDED_CHARACTERS", 200)
    FRAME.assign(text=[*FRAME.body[:-1], "a " * 150]).fillna({"team": "billing"}).to_csv("in.csv")
    said = run("calibrate schema.json in.csv -o profile.json", status=1).err
    assert "line 41 is left out: the text has 300 characters, but the embedder reads 200" in said
    run("calibrate schema.json in.csv -o profile.json --truncate head")
