"""`calibrate`, `evaluate` and `suggest` in Python, through the real routes over hashes."""

import asyncio
import json
import re
import subprocess
import sys
from typing import Literal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pydantic import BaseModel

import treeserve
from tests.support.hash_server import HashService, serving_hashes
from tests.support.hashes import HashEmbedder
from tests.support.topics import SCHEMA, draw_rows
from treeserve import AsyncClient, Client, InvalidRequestError, LocalClient

FRAME = pd.DataFrame(draw_rows(60, vague=0.2), columns=["text", "team"], index=range(900, 960))
POOL = pd.DataFrame(draw_rows(50, seed=1), columns=["text", "team"], index=range(500, 550))
KINDS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}


@pytest.fixture(scope="module")
def service():
    service = HashService(HashEmbedder())
    with serving_hashes(service) as service.url:
        yield service


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url) as client:
        yield client


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("api") / "rows.csv"
    FRAME.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def profile(client, path):
    return treeserve.calibrate(client, SCHEMA, path, cache=False)


def without_digest(profile):
    return profile.model_dump(exclude={"data_digest"})


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_gives_the_profile_and_the_figures_of_its_file(client, path, profile, kind, capsys):
    table = KINDS[kind](FRAME)
    assert without_digest(treeserve.calibrate(client, SCHEMA, table)) == without_digest(profile)
    ours, files = (treeserve.evaluate(client, SCHEMA, own) for own in (table, str(path)))
    assert ours.fields == files.fields
    assert ours.wrong
    assert all(FRAME.text.iloc[own.line] == own.text for own in ours.wrong)
    assert ours.wrong[0].place == f"row {ours.wrong[0].line}"
    assert capsys.readouterr() == ("", "")


def test_a_list_is_read_as_one_table_and_a_profile_knows_its_own_rows(client, path, profile):
    halves = [FRAME[:25], pl.from_pandas(FRAME[25:])]
    joined = treeserve.calibrate(client, SCHEMA, halves)
    assert without_digest(joined) == without_digest(profile)
    report = treeserve.evaluate(client, SCHEMA, FRAME[25:], calibration=joined)
    assert report.warnings == ["the profile was made from these rows, so the figures flatter it"]
    places = {own.place for own in treeserve.evaluate(client, SCHEMA, [POOL, path]).wrong}
    assert {re.sub(r"\d+", "N", place, count=1) for place in places} == {
        "row N of table 0",
        f"line N of {path}",
    }


def test_an_async_client_works_under_a_running_loop_with_a_model_as_schema(service, capsys):
    class Ticket(BaseModel):
        team: Literal["billing", "technical", "shipping"]

    async def run():
        async with AsyncClient(service.url) as client:
            profile = treeserve.calibrate(client, Ticket, FRAME, verbose=True)
            return treeserve.evaluate(client, Ticket, POOL, calibration=profile)

    assert asyncio.run(run()).fields["team"].accuracy > 0.9
    assert "'team': fitted to its labels" in capsys.readouterr().out


def test_labels_survive_what_pandas_does_to_columns_with_gaps(client, tmp_path):
    schema = SCHEMA | {"stars": {"choices": [1, 2, 3]}, "urgent": {"type": "boolean"}}
    rows = [
        {"text": text, "team": team, "stars": 1 + n % 3, "urgent": bool(n % 2)}
        for n, (text, team) in enumerate(draw_rows(12))
    ]
    rows[0]["stars"] = rows[1]["urgent"] = rows[2]["team"] = None
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    expected = treeserve.evaluate(client, schema, tmp_path / "rows.json").fields
    assert [figures.rows for figures in expected.values()] == [11, 11, 11]
    frame = pd.DataFrame(rows).assign(other=[object()] * 12)
    assert (frame.stars.dtype, frame.urgent.dtype) == (float, object)
    narrowed = frame.astype({"team": "category", "stars": "category", "urgent": "float32"})
    for table in (frame, narrowed, frame.convert_dtypes()):
        assert treeserve.evaluate(client, schema, table).fields == expected


def test_a_gap_is_null_in_arrow_but_could_also_be_no_label_in_pandas(client):
    schema = {"team": {"choices": ["billing"], "nullable": True}}
    cells = {"text": ["a", "b"], "team": ["billing", None]}
    assert treeserve.evaluate(client, schema, pa.table(cells)).fields["team"].rows == 2
    with pytest.raises(InvalidRequestError, match=r"row 1: 'team' is empty.*the text null, or \?"):
        treeserve.evaluate(client, schema, pd.DataFrame(cells))


def test_examples_may_be_a_table_and_are_left_out(client):
    listed = [{"context": text, "decision": {"team": team}} for text, team in FRAME[:2].values]
    reports = [
        treeserve.evaluate(client, SCHEMA, FRAME[:9], examples=e) for e in (listed, FRAME[:2])
    ]
    assert reports[0] == reports[1]
    assert (reports[0].example_rows, reports[0].fields["team"].rows) == (2, 7)


def test_calibrate_says_which_fields_have_no_labels(client, caplog):
    treeserve.calibrate(client, SCHEMA, FRAME.rename(columns={"team": "label"}))
    assert "calibrating without labels for 'team'" in caplog.text


def test_a_failed_row_is_logged_and_progress_reaches_its_total(client, caplog):
    counts = []
    table = FRAME[:10].assign(text=[*FRAME.text[:9], None])
    report = treeserve.evaluate(client, SCHEMA, table, progress=lambda *pair: counts.append(pair))
    assert report.warnings == ["row 9 is left out: the text is empty"]
    assert [r.message for r in caplog.records if r.name == "treeserve"] == report.warnings
    assert counts == sorted(counts)
    assert counts[-1] == (10, 10)
    assert "because they failed: 1" in str(treeserve.evaluate(client, SCHEMA, table[9:]))


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        ("calibrate", {"heldout": 0.2}, "no option 'heldout' here. Did you mean held_out?"),
        ("calibrate", {"calibration": "profile.json"}, "no option 'calibration'"),
        ("calibrate", {"held_out": 1}, "held_out: Input should be less than or equal to 0.9"),
        ("calibrate", {"agreement": 95}, "agreement: Input should be less"),
        ("calibrate", {"agreement": 0.8, "embedder": "none"}, "an agreement needs an embedder"),
        ("calibrate", {"embedder": "e5"}, "The client says which embedder runs"),
        ("calibrate", {"limit": 5}, "the table: has 5 usable rows"),
        ("calibrate", {"layout": "list"}, "layout: Input should be"),
        ("evaluate", {"max_error": 5}, "max_error: Input should be less"),
        ("evaluate", {"coverage": 0.9}, "need a calibration profile"),
        ("evaluate", {"column": "body"}, "but 'text', 'team'. Choose with column="),
        ("evaluate", {"columns": ["text", "team"]}, "has no labels in a column named 'team'"),
        ("evaluate", {"examples": FRAME.assign(team="x")}, "examples: row 0: 'team' has 'x'"),
        ("evaluate", {"image_root": "nowhere"}, "nowhere is not a folder"),
        ("suggest", {"rows": 0}, "rows: Input should be greater"),
        ("suggest", {}, "has no text without a label"),
    ],
)
def test_a_mistake_is_named_before_any_model_starts(function, options, cause):
    with (
        LocalClient("no/model", embedder="no/embedder") as client,
        pytest.raises(InvalidRequestError, match=re.escape(cause)),
    ):
        getattr(treeserve, function)(client, SCHEMA, FRAME, **options)


def test_a_files_error_advises_a_keyword_and_no_flag(client, tmp_path):
    (tmp_path / "old.csv").write_text("text,team\ncafé,billing", "cp1252")
    with pytest.raises(InvalidRequestError, match=r"or give encoding= \(Excel's"):
        treeserve.evaluate(client, SCHEMA, tmp_path / "old.csv")
    assert treeserve.evaluate(client, SCHEMA, tmp_path / "old.csv", encoding="cp1252").fields


def test_a_report_shows_prints_and_saves_itself(client, tmp_path):
    table = pd.DataFrame(
        {"text": ["<script>\ud83d"] * 2, "team": ["billing", "legal"]}, dtype=object
    )
    report = treeserve.evaluate(client, SCHEMA, table)
    assert re.fullmatch(r"Report\(model='hash', accuracy=\{'team': [\d.]+\}\)", repr(report))
    assert "Wrong answers, surest first" in str(report)

    shown = report._repr_html_()
    assert "&lt;script&gt;" in shown
    assert not any(tag in shown for tag in ("<script>", "<html", "<body"))
    [styles] = re.findall(r"<style>(.*?)</style>", shown, re.DOTALL)
    selectors = [own for rule in re.findall(r"(.*?)\{.*\}", styles) for own in rule.split(",")]
    assert {selector.split()[0] for selector in selectors} == {".treeserve-report"}

    report.save(tmp_path / "report.html"), report.save(str(tmp_path / "report.json"))
    assert shown.strip() in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "report.json").read_text())["fields"]["team"]["rows"] == 2
    with pytest.raises(InvalidRequestError, match=r"saved as \.html or \.json"):
        report.save(tmp_path / "report.pdf")


def test_suggested_rows_keep_their_index_and_are_never_held_out(client, profile):
    chosen = treeserve.suggest(client, SCHEMA, [POOL[["text"]], FRAME], rows=20)
    assert list(chosen.columns) == ["text", "team", "treeserve_suggested"]
    assert (len(chosen), set(chosen.team)) == (20, {"?"})
    assert chosen.text.equals(POOL.text[chosen.index])
    assert chosen.team.dtype == object  # which takes a label of any type
    chosen["team"] = POOL.team
    held_out = profile.target.holdout.decision.are_right
    for tables in ([FRAME, chosen], pd.concat([FRAME, chosen]).convert_dtypes()):
        more = treeserve.calibrate(client, SCHEMA, tables)
        assert len(more.target.holdout.decision.are_right) == len(held_out)
    assert not treeserve.calibrate(client, SCHEMA, chosen).target.holdout.decision.are_right


def test_every_kind_of_table_is_suggested_the_same_rows_in_its_own_kind(client, tmp_path):
    pool = POOL.assign(Team=None).drop(columns="team")
    pool.to_json(tmp_path / "pool.jsonl", orient="records", lines=True)
    expected = treeserve.suggest(client, SCHEMA, pool, 10).to_dict("list")
    assert list(expected) == ["text", "Team", "treeserve_suggested"]
    for tables, kind in [
        (tmp_path / "pool.jsonl", pa.Table),
        (KINDS["arrow"](pool), pa.Table),
        (KINDS["polars"](pool), pl.DataFrame),
        ([pool[:20], pool[20:]], pd.DataFrame),
        ([KINDS["polars"](pool[:20]), KINDS["polars"](pool[20:])], pl.DataFrame),
        ([KINDS["polars"](pool[:20]), pool[20:]], pa.Table),
    ]:
        chosen = treeserve.suggest(client, SCHEMA, tables, 10)
        assert isinstance(chosen, kind)
        assert pa.table(chosen).select(list(expected)).to_pydict() == expected


def test_importing_the_functions_and_the_commands_loads_no_slow_library():
    code = "import sys, treeserve.commands.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "sklearn", "pyarrow", "pandas", "torch"} & set(loaded)
