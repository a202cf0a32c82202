"""`label`, on each kind of table."""

import io
import json
import subprocess
import sys

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import treeserve
from tests.support.hash_server import HashService, serving_hashes
from tests.support.scorer import make_model
from treeserve_client import AsyncClient, Client, DecisionError, InvalidRequestError

SCHEMA = {
    "team": {"choices": ["billing", ""], "nullable": True},
    "urgent": {"type": "boolean"},
    "stars": {"type": "integer", "minimum": 1, "maximum": 3},
    "share": {"type": "number", "minimum": 0, "maximum": 1, "step": 0.5},
    "tags": {"multi": True, "choices": ["card", "app"]},
    "size": {"choices": [1, "many"]},
}
URGENT = {"urgent": SCHEMA["urgent"]}
ROWS = {"id": [*range(8)], "text": [*"abcdefg", None]}
KINDS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@pytest.fixture(scope="module")
def client(url):
    with Client(url) as client:
        yield client


@pytest.fixture(scope="module")
def written(url, tmp_path_factory):
    """What the command makes of the same rows."""
    folder = tmp_path_factory.mktemp("written")
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    pq.write_table(pa.table(ROWS), folder / "in.parquet")
    arguments = f"decide schema.json in.parquet -o out.parquet --probabilities --url {url}"
    assert treeserve(*arguments.split(), cwd=folder).returncode == 1
    return pq.read_table(folder / "out.parquet")


def list_types(table):
    return table.dtypes.tolist() if isinstance(table, pd.DataFrame) else table.schema


@each_kind
def test_a_table_comes_back_as_its_own_kind_with_the_commands_columns(client, written, make):
    labelled = client.label(SCHEMA, table := make(ROWS), probabilities=True)
    assert type(labelled) is type(table)
    assert pa.table(table).column_names == [*ROWS]
    *rows, failed = pa.table(labelled).to_pylist()
    assert rows == written.to_pylist()[:-1]
    assert failed == dict.fromkeys(written.column_names) | {"id": 7, "error": "the text is empty"}


def test_the_columns_hold_the_answers_in_their_own_types(client, written):
    kinds = [pa.string(), pa.bool_(), pa.int64(), pa.float64(), pa.list_(pa.string()), pa.string()]
    assert [written[name].type for name in SCHEMA] == kinds
    expected = [name for name in written.column_names if "expected" in name]
    assert expected == ["stars_expected", "share_expected"]
    answers = client.decide(SCHEMA, ROWS["text"][:-1])
    for row, answer in zip(written.to_pylist(), answers, strict=False):
        size = {"size": str(answer.value["size"])}
        assert {name: row[name] for name in SCHEMA} == answer.value | size
        stars = answer.fields["stars"]
        assert row["stars_probabilities"] == pytest.approx(stars.probabilities, abs=1e-4)
        assert row["stars_expected"] == stars.expected_value


@each_kind
def test_the_types_are_the_same_for_failed_rows_and_for_none(client, make):
    table = make(ROWS)
    parts = table[:7], table[7:], table[:0]
    good, failed, empty = (client.label(SCHEMA, own, probabilities=True) for own in parts)
    assert list_types(good) == list_types(failed) == list_types(empty)
    assert (len(good), len(failed), len(empty)) == (7, 1, 0)
    pq.write_table(pa.table(failed), io.BytesIO())


def test_pandas_keeps_its_index_and_whatever_it_holds(client):
    index = pd.MultiIndex.from_tuples([("b", 2), ("a", 1), ("b", 2)], names=["shop", "day"])
    frame = pd.DataFrame({"text": [*"abc"], 7: [object()] * 3}, index)
    frame.attrs["source"] = "mail"
    labelled = client.label(URGENT, frame)
    pd.testing.assert_frame_equal(labelled[["text", 7]], frame)
    assert labelled.attrs == frame.attrs
    answers = client.decide(URGENT, frame["text"])
    assert labelled["urgent"].tolist() == [answer.value["urgent"] for answer in answers]


@each_kind
@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"column": "Body"}, "b"),
        ({"columns": ["^s.*$", "body"]}, {"^s.*$": "a", "body": "b"}),
        ({"template": "{body} at {meta.tier}"}, "b at gold"),
    ],
)
def test_a_context_is_made_of_the_chosen_columns(client, make, options, context):
    table = make({"^s.*$": ["a"], "body": ["b"], "meta": [{"tier": "gold"}]})
    [row] = pa.table(client.label(URGENT, table, **options)).to_pylist()
    [answer] = client.decide(URGENT, [context])
    assert row["urgent_probability"] == round(answer.probabilities["urgent"], 4)


def test_the_tables_own_columns_keep_their_names(client):
    taken = {"text": ["a"], "Urgent": [1], "error": [2], "predicted_error": [3]}
    with pytest.warns(UserWarning, match="the target answered every context"):
        labelled = client.label(URGENT, pa.table(taken), cascade=0.0)
    added = ["predicted_urgent", "urgent_probability", "model", "predicted_predicted_error"]
    assert labelled.column_names == [*taken, *added]


async def test_the_async_client_gives_the_same(client, url):
    table, counts = pa.table(ROWS), []
    async with AsyncClient(url) as other:
        labelled = await other.label(SCHEMA, table, progress=lambda *own: counts.append(own))
    assert labelled == client.label(SCHEMA, table)
    assert counts[-1] == (8, 8)


@pytest.mark.parametrize(
    ("table", "error", "cause"),
    [
        (["a"], TypeError, "but is of type list"),
        (pd.DataFrame({"body": ["a"]}), InvalidRequestError, "no column named 'text', but 'body'"),
        (pd.DataFrame([["a", "b"]], columns=["text"] * 2), ValueError, "several columns"),
    ],
)
def test_a_bad_table_is_refused_before_any_server_is_asked(table, error, cause):
    with Client("http://127.0.0.1:1") as client, pytest.raises(error, match=cause):
        client.label(URGENT, table)


def test_a_bad_task_is_refused_even_for_no_rows(client):
    with pytest.raises(InvalidRequestError, match="max_eror: unknown key"):
        client.label(URGENT, pa.table(ROWS)[:0], max_eror=0.1)


def test_one_table_is_answered_by_one_model():
    class Replaced(HashService):
        async def decide(self, request):
            self.model = make_model(revision="2")
            return await super().decide(request)

    with serving_hashes(Replaced()) as url, Client(url) as client:
        with pytest.raises(DecisionError, match="replaced during the run"):
            client.label(URGENT, pa.table(ROWS))
        assert client.decide(URGENT, ["a"])[0].error is None


def test_pandas_needs_no_other_library(url):
    code = f"""
import sys
sys.modules.update(pyarrow=None, polars=None, decision=None)
import pandas, treeserve_client
print(*treeserve_client.Client({url!r}).label(bool, pandas.DataFrame({{"text": ["a"]}})))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["text", "answer", "answer_probability", "error"]


def test_intervals_and_periods_are_read_as_a_file_spells_them(url):
    table = pd.DataFrame({"band": pd.cut([1], [0, 5]), "month": [pd.Period("2026-01")]})
    with Client(url) as client:
        [answer] = client.decide(SCHEMA, table)
        assert [answer] == client.decide(SCHEMA, [{"band": "(0, 5]", "month": "2026-01"}])
        assert not answer.error


def test_a_table_of_examples_is_named(url):
    table = pd.DataFrame({"text": ["a"]})
    with Client(url) as client, pytest.raises(TypeError, match="examples must be a list"):
        client.label(SCHEMA, table, examples=table)
