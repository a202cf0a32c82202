"""The labelling loop through the real commands and routes, with hashes in place of the models."""

import csv
import json
import os
import re
from dataclasses import replace

import pytest

from tests.support.command import one_line, treeserve
from tests.support.hash_server import HashService, serving_hashes
from tests.support.hashes import HashEmbedder
from tests.support.tokenizers import byte_level
from tests.support.topics import SCHEMA, draw_rows, write_rows
from treeserve import Profile

TOKENIZER = byte_level()
ROWS, NEW_ROWS = draw_rows(200, vague=0.2), draw_rows(100, seed=1, vague=0.2)


@pytest.fixture(scope="module")
def service():
    return HashService(HashEmbedder())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    write_rows(folder / "fit.csv", ROWS)
    write_rows(folder / "new.csv", NEW_ROWS)
    return folder


@pytest.fixture(scope="module")
def run(service, folder):
    """The process also has `num_scored`: how many rows the target read."""

    def run(arguments, status=0, cache=folder / "cache"):
        command, *rest = arguments.split()
        service.scorer.calls.clear()
        env = os.environ | {"TREESERVE_CACHE_DIR": str(cache), "COLUMNS": "200"}
        process = treeserve(command, "schema.json", *rest, "--url", url, cwd=folder, env=env)
        assert process.returncode == status, process.stderr
        prompts = [TOKENIZER.decode(tokens) for tokens, *_ in service.scorer.calls]
        process.num_scored = sum(bool(re.search(r"#\d+-\d+", prompt)) for prompt in prompts)
        return process

    with serving_hashes(service) as url:
        yield run


@pytest.fixture(scope="module")
def calibrated(run):
    return run("calibrate fit.csv -o profile.json --agreement 0.9")


def test_calibrate_says_what_it_fitted_and_what_that_gains(calibrated, folder):
    assert Profile.load(folder / "profile.json").version == 2
    assert "'team': fitted to its labels, from the embedding alone" in calibrated.stdout
    assert "needs the embedder words" in calibrated.stdout
    assert re.search(r"In a cascade, the embedder answers about 100% .* Expect", calibrated.stdout)
    assert re.search(r"1 of its values have no label.*: 'legal'", calibrated.stderr)
    accuracy, uncorrected = re.search(
        r"team +80 +([\d.]+)% \(.*?\) +([\d.]+)%", calibrated.stdout
    ).groups()
    assert float(uncorrected) < 50 < 75 < float(accuracy)


def test_no_command_scores_a_row_that_another_has_scored(run, calibrated):
    assert calibrated.num_scored == len(ROWS)
    assert run("calibrate fit.csv -o model.json --embedder none").num_scored == 0
    assert run("evaluate fit.csv").num_scored == 0
    assert run("calibrate fit.csv new.csv -o both.json").num_scored == len(NEW_ROWS)
    assert run("evaluate new.csv --calibration model.json").num_scored == 0
    assert run("evaluate new.csv --no-cache").num_scored == len(NEW_ROWS)


@pytest.mark.usefixtures("calibrated")
def test_whatever_moves_the_scores_misses_the_cache(run, service, folder, monkeypatch):
    write_rows(folder / "few.csv", ROWS[:3])
    assert run("evaluate few.csv").num_scored == 0
    for option in ("--truncate head", "--instructions Strictly.", "--prompt-version 1"):
        assert run(f"evaluate few.csv {option}").num_scored == 3
    monkeypatch.setattr(service, "model", replace(service.model, id="another dtype"))
    assert run("evaluate few.csv").num_scored == 3


@pytest.mark.usefixtures("calibrated")
def test_neither_the_cache_nor_the_profile_holds_a_text(folder):
    files = [folder / "profile.json", *(p for p in (folder / "cache").rglob("*") if p.is_file())]
    kept = b"".join(path.read_bytes() for path in files)
    assert len(files) > 1
    assert not any(word in kept for word in (b"invoice", b"courier", b"#0-1"))


def test_a_cache_that_cannot_be_written_is_done_without(run, folder):
    assert "going on without the cache" in run("evaluate new.csv", cache=folder / "fit.csv").stderr


@pytest.mark.usefixtures("calibrated")
def test_evaluate_lists_the_rows_that_decide_gets_wrong(run, folder):
    options = "new.csv --calibration profile.json --cascade --max-error 0.2"
    decided = run(f"decide {options}")
    rows = list(csv.DictReader(decided.stdout.splitlines()))
    printed = run(f"evaluate {options} --json figures.json --html report.html").stdout
    wrong = json.loads((folder / "figures.json").read_text())["wrong"]
    assert {(w["line"], w["text"], w["label"], w["answer"], w["abstain"]) for w in wrong} == {
        (line, row["text"], row["team"], row["predicted_team"], row["team_abstain"] == "true")
        for line, row in enumerate(rows, 2)
        if row["team"] != row["predicted_team"]
    }
    assert f"line {wrong[0]['line']}, team:" in printed
    assert wrong[-1]["text"] in (folder / "report.html").read_text()
    assert "unlike" not in decided.stderr


@pytest.mark.usefixtures("calibrated")
@pytest.mark.parametrize(
    ("rows", "sign"),
    [
        ([(f"la facture n°{n}", "") for n in range(40)], "further from its texts"),
        (draw_rows(60, seed=2, vague=1), "answered less surely"),
        ([row for row in draw_rows(150, 3) if row[1] == "shipping"], 'is "shipping" in 100%'),
    ],
)
def test_decide_warns_of_a_file_that_is_unlike_the_profiles(run, folder, rows, sign):
    write_rows(folder / "drifted.csv", rows)
    process = run("decide drifted.csv --calibration profile.json")
    assert re.search(f"drifted.csv: these rows are unlike the profile's: .*{sign}", process.stderr)
    assert len(process.stdout.splitlines()) == 1 + len(rows)


def test_suggested_rows_are_new_and_doubtful_and_never_held_out(run, folder):
    pool = draw_rows(300, seed=4, vague=0.2) + ROWS[:20]
    (folder / "pool.csv").write_text(
        "Id;Text\n" + "".join(f"{n};{t}\n" for n, (t, _) in enumerate(pool))
    )
    assert run("suggest pool.csv fit.csv -n 30 -o next.csv").num_scored == 0
    with (folder / "next.csv").open() as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    assert list(rows[0]) == ["Id", "Text", "team", "treeserve_suggested"]
    assert {row["team"] for row in rows} == {"?"}
    chosen = dict(pool[int(row["Id"])] for row in rows)
    assert len(chosen) == 30
    assert not chosen.keys() & dict(ROWS).keys()
    assert sum(len(text.split()) == 3 for text in chosen) > 15

    labelled = (folder / "next.csv").read_text()
    for text, team in chosen.items():
        labelled = labelled.replace(f"{text};?", f"{text};{team}")
    (folder / "next.csv").write_text(labelled)
    run("calibrate fit.csv next.csv -o more.json")
    assert len(Profile.load(folder / "more.json").target.holdout.decision.are_right) == 80
    assert "backs no guarantee" in run("calibrate next.csv -o only.json").stdout
    run("suggest pool.csv next.csv -n 500 -o rest.jsonl")
    rest = {json.loads(line)["Text"] for line in (folder / "rest.jsonl").read_text().splitlines()}
    assert rest == dict(pool).keys() - chosen.keys()


@pytest.mark.usefixtures("calibrated")
def test_a_server_without_an_embedder_fails_only_what_needs_one(run, service, monkeypatch):
    monkeypatch.setattr(service, "embedder", None)
    assert "on the model's scores alone" in run("calibrate fit.csv -o plain.json").stderr
    run("decide new.csv --calibration plain.json")
    for command in ("decide", "evaluate"):
        process = run(f"{command} new.csv --calibration profile.json", status=2)
        assert "needs the embedder words: this server's config has no embedder" in one_line(process)
