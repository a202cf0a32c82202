import csv
import io
import json
import subprocess
from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.servers import SCRIPTS, wait_for
from treeserve.files.output import Output
from treeserve.files.source import Sources

TYPED = pa.table(
    {
        "text": pa.array(["a", None], pa.large_string()),
        "small": pa.array([1, None], pa.int8()),
        "share": pa.array([0.1, None], pa.float32()),
        "price": [Decimal("12.50"), None],
        "sent": pa.array([1, None], pa.timestamp("ns", "Europe/Oslo")),
        "due": [date(2024, 3, 1), None],
        "tier": pa.array(["gold", None]).dictionary_encode(),
        "raw": [b"\xff", None],
        "user": [{"tags": ["x"]}, None],
        "pairs": pa.array([[(b"k", 1)], None], pa.map_(pa.binary(), pa.int64())),
    },
    metadata={"origin": "test"},
)
READERS = {
    "out.csv": pd.read_csv,
    "out.tsv.gz": lambda path: pd.read_csv(path, sep="\t"),
    "out.json": pd.read_json,
    "out.json.gz": pd.read_json,
    "out.jsonl": lambda path: pd.read_json(path, lines=True),
    "out.parquet": pd.read_parquet,
}


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_parquet_keeps_the_inputs_types_and_has_typed_answers(run, decide, folder):
    pq.write_table(TYPED, "in.parquet")
    run("decide schema.json in.parquet -o out.parquet --probabilities", status=1)
    table = pq.read_table("out.parquet")
    assert table.select(TYPED.column_names).equals(pq.read_table("in.parquet"), check_metadata=True)
    assert (table["team"].type, table["stars"].type) == (pa.string(), pa.int64())
    good, bad = table.drop_columns(TYPED.column_names).to_pylist()
    assert bad == dict.fromkeys(good) | {"error": "row 2: the text is empty"}
    assert good.pop("error") is None
    assert good.items() <= decide("in.parquet --probabilities", status=1)[0].items()
    mean = sum(int(value) * chance for value, chance in good["stars_probabilities"].items())
    assert good["stars_expected"] == pytest.approx(mean, abs=1e-3)
    assert [path.name for path in folder.glob("out*")] == ["out.parquet"]
    assert "already exists" in run("decide schema.json in.parquet -o out.parquet", status=2).err


def test_parquets_types_are_written_as_text_too(run, decide):
    pq.write_table(TYPED.append_column("gap", [[float("nan")] * 2]), "in.parquet")
    expected = {"share": 0.1, "price": "12.50", "due": "2024-03-01", "raw": "/w==", "gap": None}
    assert decide("in.parquet --limit 1")[0].items() >= (expected | {"pairs": {"aw==": 1}}).items()
    run("decide schema.json in.parquet -o out.csv", status=1)
    frame = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert frame.loc[0, ["share", "user", "gap"]].tolist() == ["0.1", '{"tags": ["x"]}', ""]
    assert set(frame.loc[1, TYPED.column_names]) == {""}


def test_other_formats_get_the_types_that_hold_all_their_values(run, folder):
    first = {"text": "a", "id": 1, "size": 1, "long": 2**60, "flag": 1.5, "user": {}, "none": {}}
    last = {"text": "b\ud83d", "id": "x", "size": 0.5, "long": 0.5, "flag": True, "user": {"a": 1}}
    (folder / "in.json").write_text(json.dumps([first] * 1100 + [last]))
    run("decide schema.json in.json -o out.parquet")
    rows = pq.read_table("out.parquet", columns=list(first)).to_pylist()
    assert [list(rows[n].values()) for n in (0, -1)] == [
        ["a", "1", 1.0, str(2**60), "1.5", {"a": None}, "{}"],
        ["b\ufffd", "x", 0.5, "0.5", "true", {"a": 1}, None],
    ]


def test_a_sheets_types_and_those_of_several_files_are_kept(run, folder):
    times = [datetime(2024, 3, 1), datetime(2024, 3, 1, 9, 30)]
    pd.DataFrame({"text": ["a", "b"], "n": [1, None], "at": times}).to_excel("a.xlsx", index=False)
    pq.write_table(pa.table({"Text": ["c"], "n": pa.array([2], pa.int8())}), "b.parquet")
    run("decide schema.json a.xlsx b.parquet -o out.parquet")
    table = pq.read_table("out.parquet", columns=["text", "n", "at"])
    assert table.to_pydict() == {"text": list("abc"), "n": [1, None, 2], "at": [*times, None]}
    assert table["n"].type == pa.int64()


def test_a_table_without_rows_gives_one(run, folder):
    pq.write_table(TYPED.slice(0, 0), "in.parquet")
    for name in ["out.csv", "out.json", "out.parquet"]:
        run(f"decide schema.json in.parquet -o {name}")
        assert len(READERS[name](name)) == 0


def test_cells_are_copied_as_they_were_unless_formulas_are_escaped(run, folder):
    (folder / "signs.json").write_text('{"sign": {"choices": ["+", "-"]}}')
    (folder / "in.csv").write_text("id, text\n 1,   =a\n")
    [escaped] = read_csv(run("decide signs.json in.csv").out)
    [plain] = read_csv(run("decide signs.json in.csv --no-escape-formulas").out)
    assert (plain["id"], plain["text"], plain["sign"] in "+-") == (" 1", "   =a", True)
    assert escaped == plain | {name: f"'{plain[name]}" for name in ["text", "sign"]}


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_column_shows_which_rows_were_cut(run, folder, name):
    (folder / "in.txt").write_text("short\n" + "long " * 1000)
    run(f"decide schema.json in.txt -o {name} --truncate ends")
    assert READERS[name](name)["truncated"].tolist() == [False, True]


@pytest.mark.parametrize("step", ["append", "end"])
@pytest.mark.parametrize("name", READERS)
def test_every_format_resumes_to_the_whole_file(run, service, folder, monkeypatch, name, step):
    (folder / "in.txt").write_text("\n".join(f"row {n}" for n in range(20)))
    run(f"decide schema.json in.txt -o whole.{name}")
    real = getattr(Output, step)

    def interrupt(output, data, *counts):
        if output.checkpoint.num_rows:
            output.file.write(data + b"torn")
            raise KeyboardInterrupt
        real(output, data, *counts)

    with monkeypatch.context() as patch:
        patch.setattr(Output, step, interrupt)
        run(f"decide schema.json in.txt -o {name}", status=130)
    run(f"decide schema.json in.txt -o {name}")
    assert "row 0" not in service.contexts
    assert READERS[name](name).equals(READERS[name](f"whole.{name}"))
    assert len(READERS[name](name)) == 20
    assert [path.name for path in folder.glob("out*")] == [name]


def test_parquet_survives_a_kill_and_refuses_another_job(run, service, folder):
    texts = [f"row {n}" for n in range(1000)]
    pq.write_table(pa.table({"text": texts, "id": range(1000)}), "in.parquet")
    arguments, service.requests = "decide schema.json in.parquet -o out.parquet", []
    checkpoint = folder / "out.parquet.answers.resume"
    command = [SCRIPTS / "treeserve", *arguments.split(), "--url", service.url]
    with subprocess.Popen(command) as process:
        wait_for(lambda: len(service.requests) > 4, seconds=60)
        process.kill()
    assert json.loads(checkpoint.read_text())["num_rows"]
    assert not (folder / "out.parquet").exists()

    for flags, cause in {
        "--limit 5": "--limit",
        "--probabilities": "--probabilities",
        "--adapter legal": "adapter",
        "--column text --column id": "column",
        "--template {text}!": "column",
    }.items():
        assert f"a different {cause}." in run(f"{arguments} {flags}", status=2).err
    run(arguments)
    run("decide schema.json in.parquet -o whole.parquet")
    assert pq.read_table("out.parquet").equals(pq.read_table("whole.parquet"))


def test_one_large_row_group_is_never_held_whole(tmp_path):
    texts = pa.array([f"{n:2000}" for n in range(20_000)])
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "in.parquet", compression="none")
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in Sources([path]).read_rows()]
    assert len(held) == len(texts)
    assert max(held) < texts.nbytes / 3
