import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.hash_server import HashService
from treeserve_client.tables.columns import AnswerColumns
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest

SCHEMA = {
    "team": {"choices": ["billing", ""], "nullable": True},
    "urgent": {"type": "boolean"},
    "stars": {"type": "integer", "minimum": 1, "maximum": 3},
    "share": {"type": "number", "minimum": 0, "maximum": 1, "step": 0.5},
    "tags": {"multi": True, "choices": ["card", "app"]},
    "size": {"choices": [1, "many"]},
}


def test_the_inputs_columns_keep_their_names():
    request = {"schema": {"urgent": SCHEMA["urgent"]}, "max_error": 0.1, "cascade": 0.0}
    assert AnswerColumns(request, ["Urgent", "error", "predicted_error"]).names == [
        "predicted_urgent",
        "urgent_probability",
        "urgent_abstain",
        "model",
        "predicted_predicted_error",
    ]


async def test_every_batch_has_one_schema_and_parquet_keeps_it():
    request = {"schema": SCHEMA, "contexts": list("abcdefgh")}
    results = (await HashService().decide(DecisionRequest.from_data(request))).results
    columns = AnswerColumns(request, [], probabilities=True)
    failed = columns.to_arrow([columns.fill(InvalidRequestError("is bad"), "line 2")])
    answered = columns.to_arrow([columns.fill(result) for result in results])
    pq.write_table(pa.concat_tables([failed, answered]), file := io.BytesIO())
    table = pq.read_table(file)

    kinds = [pa.string(), pa.bool_(), pa.int64(), pa.float64(), pa.list_(pa.string()), pa.string()]
    assert [table[name].type for name in SCHEMA] == kinds
    assert [name for name in table.column_names if "expected" in name] == [
        "stars_expected",
        "share_expected",
    ]
    bad, *rows = table.to_pylist()
    assert bad == dict.fromkeys(columns.names) | {"error": "line 2: is bad"}
    for row, result in zip(rows, results, strict=True):
        assert {name: row[name] for name in SCHEMA} == result.decision | {
            "size": str(result.decision["size"])
        }
        stars = result.fields["stars"]
        assert row["stars_probabilities"] == pytest.approx(stars.probabilities, abs=1e-4)
        assert row["stars_expected"] == stars.expected_value
