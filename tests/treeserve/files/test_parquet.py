"""Arrow's values reach the model and the output unchanged, and in bounded memory."""

import csv
import json
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.caps import run_capped
from treeserve import Client
from treeserve.data.labeller import Labeller
from treeserve.files.arrow_rows import find_schema, read_batches
from treeserve.files.source import Sources
from treeserve_client.tables.row_context import ContextSpec

SINGLE = pa.float32()
TYPED = pa.table(
    {
        "price": pa.array([19.99], SINGLE),
        "sizes": pa.array([[0.1, None]], pa.list_(SINGLE)),
        "box": pa.array([{"kg": [2.2]}], pa.struct({"kg": pa.large_list(SINGLE)})),
        "pair": pa.array([[0.3, 0.7]], pa.list_(SINGLE, 2)),
        "rates": pa.array([[("eu", 0.2)]], pa.map_(pa.string(), SINGLE)),
        "fee": pa.array([Decimal("19.99")], pa.decimal128(38, 18)),
    }
)


def test_ray_data_and_the_command_read_one_file_alike(decide, service, folder):
    pq.write_table(TYPED, "in.parquet")
    template = " ".join(f"{{{name}}}" for name in TYPED.column_names)
    expected = ['19.99 [0.1, null] {"kg": [2.2]} [0.3, 0.7] {"eu": 0.2} 19.99']
    decide("in.parquet", "--template", template)
    assert service.contexts == expected

    service.requests, table = [], pq.read_table("in.parquet")
    request = {"schema": json.loads((folder / "schema.json").read_text())}
    connect = partial(Client, service.url)
    answered = Labeller(connect, request, ContextSpec(template=template), folder, False)(table)
    assert service.contexts == expected
    assert answered.select(table.column_names) == table


def test_a_column_is_text_if_no_type_gives_its_values_back(run, folder):
    rows = [
        {"text": "a", "flag": 2.5, "list": [2.5, True], "box": {"a": 2.5}, "fits": [{"a": 1}]},
        {"text": "b", "flag": True, "list": [], "box": {"a": True}, "fits": [{"a": 0.5, "b": "x"}]},
    ]
    (folder / "in.json").write_text(json.dumps(rows))
    run("decide schema.json in.json -o out.parquet")
    assert pq.read_table("out.parquet", columns=list(rows[0])[1:]).to_pydict() == {
        "flag": ["2.5", "true"],
        "list": ["[2.5, true]", "[]"],
        "box": ['{"a": 2.5}', '{"a": true}'],
        "fits": [[{"a": 1, "b": None}], [{"a": 0.5, "b": "x"}]],
    }


def test_files_of_unlike_types_keep_their_values(run, folder):
    pq.write_table(TYPED.append_column("text", [["a"]]), "a.parquet")
    row = {"text": "b", "price": 0.5, "sizes": [1], "rates": "none", "fee": 0.1}
    (folder / "b.jsonl").write_text(json.dumps(row))
    run("decide schema.json a.parquet b.jsonl -o out.parquet")
    assert pq.read_table("out.parquet", columns=list(row)[1:]).to_pydict() == {
        "price": [19.99, 0.5],
        "sizes": [[0.1, None], [1]],
        "rates": ['{"eu": 0.2}', "none"],
        "fee": ["19.990000000000000000", "0.1"],
    }


def test_a_decimal_is_copied_without_an_exponent(run, decide, folder):
    digits = ["0.00000000", "0.00000012", "-1.50000000"]
    fees = pa.array(map(Decimal, digits), pa.decimal128(18, 8))
    pq.write_table(pa.table({"text": list("abc"), "fee": fees}), "in.parquet")
    assert [row["fee"] for row in decide("in.parquet")] == digits
    run("decide schema.json in.parquet -o out.csv")
    written = (folder / "out.csv").read_text().splitlines()
    assert [row["fee"] for row in csv.DictReader(written)] == digits


def test_a_value_that_python_cannot_hold_is_named(run):
    pq.write_table(pa.table({"text": ["a"], "due": pa.array([2**30], pa.date32())}), "in.parquet")
    assert "has a value that cannot be read" in run("decide schema.json in.parquet", status=2).err


def save_repeats(path, column, **options):
    """3,000 rows in 32 KB, which hold 900 MB of text."""
    repeats = pa.DictionaryArray.from_arrays([0] * 3000, ["word " * 60_000])
    if column == "nested":
        repeats = pa.ListArray.from_arrays(range(3001), repeats)
    columns = {"text": ["short"] * 3000} | {column: repeats}
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.mark.parametrize(
    ("column", "is_category"), [("text", False), ("text", True), ("nested", False)]
)
def test_a_repeated_value_is_not_held_for_a_whole_batch(tmp_path, column, is_category):
    path = save_repeats(tmp_path / "in.parquet", column, store_schema=is_category)
    (other := tmp_path / "other.jsonl").write_text('{"text": "which makes a category plain"}')

    def find_most_held():
        sources, before = Sources([path, other]), pa.total_allocated_bytes()
        batches = read_batches(sources, find_schema(sources))
        return sources.num_rows, max(pa.total_allocated_bytes() - before for _ in batches)

    num_rows, held = run_capped(find_most_held, megabytes=150)
    assert num_rows == 3001
    assert held < 50_000_000
