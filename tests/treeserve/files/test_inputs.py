"""One table gives the same answers, however it was saved and handed over."""

import gzip
import json
import os
from datetime import date, datetime

import openpyxl
import pandas as pd
import pytest

from tests.support.command import treeserve
from treeserve_client.wire.contexts import write_text

NAMES = ["subject", "body", "seats", "price", "paid", "due", "sent"]
CELLS = [
    ["Café", 'Say "hi",\nthen go', 3, 0.1, True, date(2024, 3, 1), datetime(2024, 3, 1, 9, 30)],
    ["{body}", "  indented; 007", None, 2.0, False, None, datetime(2024, 3, 2)],
    [None, "24", 12, None, True, date(2024, 12, 31), None],
]
CONTEXTS = [
    'subject: Café\nbody: Say "hi",\n  then go\nseats: 3\nprice: 0.1\npaid: true\n'
    "due: 2024-03-01\nsent: 2024-03-01T09:30:00",
    "subject: {body}\nbody:   indented; 007\nseats:\nprice: 2\npaid: false\ndue:\nsent: 2024-03-02",
    "subject:\nbody: 24\nseats: 12\nprice:\npaid: true\ndue: 2024-12-31\nsent:",
]
FRAME = pd.DataFrame(CELLS, columns=NAMES)
RECORD = " ".join(f"--column {name}" for name in NAMES)
ANSWERS = ["team", "team_probability", "stars", "stars_probability"]


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)


def save_untidy_workbook(path):
    cells = [[*row] for row in CELLS]
    cells[2][1] = 24  # as Excel takes what is typed
    rows = [[], ["Tickets, March"], [], [f"{n.title()} " for n in NAMES], cells[0], [], *cells[1:]]
    shifted = [[None, *row] for row in [*rows, [" "]]]
    save_workbook(path, notes=[["By Kim"]], data=shifted, empty=[], hidden=[NAMES, CELLS[0]])


def save_for_windows(path):
    text = "March;\n\n" + FRAME.to_csv(sep=";", index=False).replace("True", "TRUE") + ";;\n"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))


def save_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    (path / ".part-1.parquet").touch()
    FRAME[:1].to_parquet(path / "part-2.parquet")
    FRAME[1:].rename(columns=str.upper).to_parquet(path / "part-10.parquet")


def as_json(**options):
    return lambda path: FRAME.to_json(path, date_format="iso", **options)


SAVERS = {
    "pandas.csv": FRAME.to_csv,
    "pandas.csv.gz": FRAME.to_csv,
    "pandas.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "windows.CSV": save_for_windows,
    "pandas.xlsx": FRAME.to_excel,
    "untidy.xlsx": save_untidy_workbook,
    "pandas.parquet": FRAME.to_parquet,
    "narrow.parquet": FRAME.astype(
        {"subject": "category", "seats": "Int8", "price": "float32", "sent": "datetime64[ns]"}
    ).to_parquet,
    "parts": save_parts,
    "lines.jsonl": as_json(orient="records", lines=True),
    "lines.json.gz": as_json(orient="records", lines=True),
    "python.json": lambda path: path.write_text(
        json.dumps({"rows": FRAME.to_dict("records")}, indent=2, default=str).replace(
            '"NaT"', "NaN"
        )
    ),
    **{f"{o}.json": as_json(orient=o) for o in ["records", "columns", "index", "split", "table"]},
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_table_gives_the_same_answers_however_it_was_saved(decide, service, folder, name):
    (folder / "clean.json").write_text(json.dumps(CONTEXTS))
    expected = [[row[key] for key in ANSWERS] for row in decide("clean.json")]
    SAVERS[name](folder / name)
    assert [[row[key] for key in ANSWERS] for row in decide(f"{name} {RECORD}")] == expected
    assert service.contexts == CONTEXTS
    decide(f"{name} --column body")
    assert service.contexts == [row[1] for row in CELLS]


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_paths_templates_records_and_chats(decide, run, service, folder, name):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    frame = pd.DataFrame([{"user": {"tier": "gold", "age": 3}, "chat": chat, "user.age": "old"}])
    frame.to_json(folder / "in.jsonl", orient="records", lines=True)
    frame.to_parquet(folder / "in.parquet")
    for arguments, context in {
        "--column user": write_text({"tier": "gold", "age": 3}),
        "--column chat": write_text(chat),
        "--column user.age --column chat.0.content": "user.age: old\nchat.0.content: Hi",
        r"--template {user.tier}\n{chat[-1].content}": "gold\nYes?",
    }.items():
        decide(f"{name} {arguments}")
        assert service.contexts == [context]
    for arguments, cause in {
        "--column user.teir": "has nothing at 'user.teir' in any row",
        "--template {user}{title}": "has no column named 'title'",
        "--template {user} --column chat": "give one or the other",
    }.items():
        assert cause in run(f"decide schema.json {name} {arguments}", status=2).err


def test_a_sheet_is_never_guessed(decide, run, folder):
    save_workbook(folder / "in.xlsx", May=[["text"], ["a"]], June=[[], ["text", "id"], [None, 1]])
    assert "'May', 'June'. Choose with --sheet" in run("decide schema.json in.xlsx", status=2).err
    assert "no sheet named 'July'" in run("decide schema.json in.xlsx --sheet July", status=2).err
    assert decide("in.xlsx --sheet june", status=1) == [
        {"text": None, "id": 1, "error": "row 3: the text is empty"}
    ]


def test_a_pandas_index_is_kept(decide, folder):
    for orient in ["columns", "index", "split"]:
        FRAME.set_axis(list("xyz")).to_json(folder / "in.json", orient=orient, date_format="iso")
        assert [row["index"] for row in decide("in.json --column body")] == list("xyz")


def test_several_files_are_one_table_up_to_the_limit(decide, folder):
    (folder / "a.csv").write_text("id,text\n1,a\n2,\n")
    (folder / "b.jsonl").write_text('{"Text": "c", "tier": 1}\n{"Text": "d", "late": 1}\n')
    (folder / "c.parquet").write_text("never opened")
    first, bad, last = decide("a.csv b.jsonl c.parquet --limit 3", status=1)
    assert (first["text"], last["text"], last["tier"]) == ("a", "c", 1)
    assert bad["error"] == "line 3 of a.csv: the text is empty"


def test_a_folder_must_be_clear_about_its_files(decide, run, folder):
    (folder / "in").mkdir()
    assert "has no file of" in run("decide schema.json in", status=2).err
    (folder / "in/a.csv").write_text("text\na\n")
    (folder / "in/README.txt").write_text("About a.csv")
    assert "csv and txt. Choose with --format" in run("decide schema.json in", status=2).err
    assert [row["text"] for row in decide("in --format csv")] == ["a"]
    assert "input's folder" in run("decide schema.json in --format csv -o in/b.csv", status=2).err


@pytest.mark.parametrize("name", ["csv.gz", "parquet", "xlsx"])
def test_standard_input_is_read_as_a_file_is(run, service, folder, name):
    SAVERS[f"pandas.{name}"](path := folder / f"in.{name}")
    reading, writing = os.pipe()
    os.write(writing, path.read_bytes())
    os.close(writing)
    arguments = f"decide schema.json - --format {name} --column body --url {service.url}"
    process = treeserve(*arguments.split(), stdin=reading)
    os.close(reading)
    expected = run(f"decide schema.json {path.name} --column body").out
    assert process.stdout == expected.replace("\r\n", "\n")


def test_standard_input_needs_its_format(run):
    assert "standard input: its format must be" in run("decide schema.json -", status=2).err


def test_identical_texts_are_scored_once(decide, service, folder):
    (folder / "in.txt.gz").write_bytes(gzip.compress(b"a\nb\n" * 50))
    rows = decide("in.txt.gz")
    assert rows == rows[:2] * 50
    assert service.contexts == ["a", "b"]
