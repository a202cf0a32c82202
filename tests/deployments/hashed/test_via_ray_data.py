"""`treeserve.data.decide` on real Ray Data.

It runs last in this folder. It leaves the application idle for a minute, and the first shards after
that may all go to one replica, which the tests of survival do not expect.
"""

import time
from typing import Literal

import psutil
import pyarrow as pa
import pytest
import ray
from pydantic import BaseModel
from ray import serve

from tests.support.cluster import API_KEY, SCHEMA, make_contexts, model_args
from tests.support.servers import is_alive, wait_for
from treeserve import InvalidRequestError
from treeserve.data import decide

TEXTS = make_contexts(40)


def make_dataset(texts):
    ids = pa.array(range(len(texts)), pa.int16())
    return ray.data.from_arrow(pa.table({"id": ids, "text": texts, "kind": ["own"] * len(texts)}))


def find_processes(title):
    children = psutil.Process().children(recursive=True)
    return [child for child in children if is_alive(child) and title in " ".join(child.cmdline())]


def test_an_application_adds_the_answers_in_typed_columns(app):
    dataset = make_dataset([*TEXTS, None, TEXTS[0]])
    keys = {"url": app.url, "api_key": API_KEY, "concurrency": 1, "batch_size": 20}
    answered = decide(dataset, SCHEMA, probabilities=True, **keys).materialize()
    types = dict(zip(answered.schema().names, answered.schema().types, strict=True))
    assert (types["id"], types["stars"], types["error"]) == (pa.int16(), pa.int64(), pa.string())
    *rows, empty, copy = sorted(answered.take_all(), key=lambda row: row["id"])
    for row, result in zip(rows, app.decide(TEXTS)["results"], strict=True):
        assert (row["kind"], row["error"]) == ("own", None)
        assert {"kind": row["predicted_kind"], "stars": row["stars"]} == result["decision"]
        assert row["stars_expected"] == pytest.approx(result["fields"]["stars"]["expected_value"])
    assert (empty["error"], empty["stars"]) == ("the text is empty", None)
    assert copy == rows[0] | {"id": 41}


def test_a_handle_takes_records_and_a_pydantic_model(app):
    class Ticket(BaseModel):
        team: Literal["billing", "sales", "legal"]

    keys = {"handle": serve.get_app_handle(app.name), "concurrency": 1}
    rows = decide(make_dataset(TEXTS), Ticket, column=["text", "id"], **keys).take_all()
    records = [{"text": row["text"], "id": row["id"]} for row in rows]
    results = app.decide(records, schema=Ticket.model_json_schema())["results"]
    assert len(rows) == len(TEXTS)
    assert [row["team"] for row in rows] == [result["decision"]["team"] for result in results]


def test_spans_and_a_rows_choices_get_their_columns(app):
    schema = {"quote": {"type": "span", "source": "text"}, "pick": {"choices_from": "options"}}
    records = [{"text": text, "options": ["a", f"b{n}"]} for n, text in enumerate(TEXTS[:6])]
    keys = {"url": app.url, "api_key": API_KEY, "concurrency": 1, "evidence": 1}
    dataset = ray.data.from_arrow(pa.Table.from_pylist(records))
    rows = decide(dataset, schema, column=["text", "options"], **keys).take_all()
    assert len(rows) == len(records)
    for row in rows:
        assert row["text"][row["quote_start"] : row["quote_end"]] == row["quote"]
        assert row["options"][row["pick_index"]] == row["pick"]
        assert row["pick_evidence"]


@pytest.mark.parametrize(
    ("keys", "error", "cause"),
    [
        ({"column": "body"}, InvalidRequestError, "the table has no column named 'body'"),
        ({"max_error": 0.1}, InvalidRequestError, "need a calibration profile"),
        ({"colum": "text"}, InvalidRequestError, "colum: unknown key"),
        ({"url": "http://127.0.0.1:1", "model": "other"}, ValueError, "only one of"),
    ],
)
def test_a_mistake_is_named_before_any_actor_starts(cluster, keys, error, cause):
    with pytest.raises(error, match=cause):
        decide(make_dataset(TEXTS), SCHEMA, **keys)


def read_batches(dataset):
    return iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))


def assert_whole(batches, num_rows):
    rows = pa.concat_tables(batches).sort_by("id").to_pydict()
    assert rows["id"] == list(range(num_rows))
    assert set(rows["error"]) == {None}
    return rows


def test_a_killed_actor_loses_and_doubles_no_row(app, hash_model):
    texts = [*TEXTS[:25], "HOLD", *TEXTS[25:]]
    keys = {"url": app.url, "api_key": API_KEY, "concurrency": 1, "batch_size": 10}
    with hash_model.holding():
        batches = read_batches(decide(make_dataset(texts), SCHEMA, **keys))
        first = next(batches)
        for actor in wait_for(lambda: find_processes("ray::MapWorker")):
            actor.kill()
    rows = assert_whole([first, *batches], len(texts))
    assert rows["stars"] == [result["decision"]["stars"] for result in app.decide(texts)["results"]]


def hold_second_half(texts, gate):
    """A dataset whose later rows come only once the file `gate` exists."""
    half = len(texts) // 2
    table = pa.table({"id": range(len(texts)), "text": texts})

    def hold(batch):
        while batch["id"][0].as_py() >= half and not gate.exists():
            time.sleep(0.1)
        return batch

    halves = ray.data.from_arrow([table[:half], table[half:]])
    return halves.map_batches(hold, batch_size=None, batch_format="pyarrow")


def test_a_pool_runs_a_real_engine_and_replaces_one_that_dies(cluster, tiny_model, tmp_path):
    texts, gate = make_contexts(100) * 4, tmp_path / "gate"
    keys = model_args(tiny_model("qwen3")) | {"concurrency": 1, "batch_size": 50}
    batches = read_batches(decide(hold_second_half(texts, gate), SCHEMA, **keys))
    first = next(batches)
    [engine] = find_processes("VLLM::EngineCore")
    engine.kill()
    wait_for(lambda: not is_alive(engine))
    gate.touch()
    chances = assert_whole([first, *batches], len(texts))["stars_probability"]
    assert chances == pytest.approx(chances[:100] * 4, abs=2e-4)
    assert len(set(chances)) > 20
    wait_for(lambda: not find_processes("VLLM::EngineCore"), seconds=60)
