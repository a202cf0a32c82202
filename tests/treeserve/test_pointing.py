"""Answers that point, through the client, tables, the commands and calibration."""

import json
import re
from typing import Annotated

import pandas as pd
import pyarrow as pa
import pytest
from pydantic import BaseModel

import treeserve
from tests.support import command
from tests.support.hash_server import HashService, serving_hashes
from tests.support.hashes import HashEmbedder
from tests.support.wishes import WishScorer
from treeserve import ChoicesFrom, Client, Span


class Order(BaseModel):
    city: Annotated[str | None, Span(source="body")]
    pet: Annotated[str, ChoicesFrom("pets")]
    urgent: bool


def wish(message):
    city = re.search(r"to ([A-Z]\w+)", message)
    return {"city": city and city[1], "pet": "Dog", "urgent": "now" in message, "all": ["Oslo"]}


def draw_rows(count):
    """The model misses every tenth row's city, which is in lower case."""
    cities = [["Oslo", "Rome", "Lima", None][n % 4] if n % 10 else "bern" for n in range(count)]
    return pd.DataFrame(
        {
            "body": [
                f"Row {n}: go{f' to {c}' if c else ''}{' now' * (n % 2)}."
                for n, c in enumerate(cities)
            ],
            "pets": [["Cow", "Dog"][:: 1 if n % 3 else -1] for n in range(count)],
            "city": [city or "null" for city in cities],
            "pet": "Dog",
            "urgent": [bool(n % 2) for n in range(count)],
        }
    )


@pytest.fixture(scope="module")
def url():
    service = HashService(HashEmbedder())
    service.scorer = WishScorer(wish)
    with serving_hashes(service) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with Client(url) as client:
        yield client


def test_a_pydantic_model_takes_spans_and_choices(client):
    [answer] = client.decide(Order, [{"body": "Go to Oslo now.", "pets": ["Cow", "Dog"]}])
    assert answer.value == Order(city="Oslo", pet="Dog", urgent=True)
    assert (answer.fields["city"].start, answer.fields["pet"].index) == (6, 1)

    class Places(BaseModel):
        all: Annotated[list[str], Span(max_words=1)]

    assert client.decide(Places, ["To Oslo"])[0].value.all == ["Oslo"]


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.Table.from_pandas])
def test_a_table_gets_offsets_indices_and_evidence(client, convert):
    table = convert(draw_rows(4)[["body", "pets"]])
    labelled = client.label(Order, table, evidence=1, probabilities=True)
    row = pa.table(labelled).to_pylist()[1]
    assert row["body"][row["city_start"] : row["city_end"]] == row["city"] == "Rome"
    assert (row["city_source"], row["pet_index"]) == ("body", 1)
    assert (row["urgent_evidence"], row["urgent_evidence_start"]) == ([row["body"]], [0])
    assert json.loads(row["pet_probabilities"]).keys() == {"Cow", "Dog"}


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_the_command_reads_choices_from_a_csv_cell(url, tmp_path, output):
    rows = draw_rows(4)[["body", "pets"]]
    rows.assign(pets=rows["pets"].map(json.dumps)).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "schema.json").write_text(json.dumps(Order.model_json_schema()))
    flags = ["--evidence", "1", "--chunk-tokens", "auto", "--probabilities", "-o", output]
    process = command.treeserve(
        "decide", "schema.json", "rows.csv", *flags, "--url", url, cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    read = pd.read_csv if output.endswith("csv") else pd.read_parquet
    written = read(tmp_path / output)
    assert list(written["pet_index"]) == [0, 1, 1, 0]
    assert list(written["city_start"][1:3]) == [13, 13]


def test_evaluate_scores_them_and_calibrate_bounds_their_error(client):
    rows = draw_rows(100)
    fields = treeserve.evaluate(client, Order, rows).fields
    assert {name: own.accuracy for name, own in fields.items()} == {
        "city": 0.9,
        "pet": 1,
        "urgent": 1,
    }

    profile = treeserve.calibrate(client, Order, rows, held_out=0.6)
    report = treeserve.evaluate(
        client, Order, rows, calibration=profile, max_error=0.3, coverage=0.8
    )
    assert report.fields["city"].answered > 0
    assert report.fields["city"].answered_error <= 0.3
    context = {"body": "Row 1: go to Oslo now.", "pets": ["Cow", "Dog"]}
    [strict] = client.decide(Order, [context], calibration=profile, max_error=0.05)
    assert (strict.value.city, strict.fields["city"].abstain) == ("Oslo", True)


def test_a_schema_of_spans_alone_can_be_calibrated_in_pieces(client):
    schema, rows = {"city": {"type": "span", "nullable": True}}, draw_rows(40)
    keys = {"column": "body", "chunk_tokens": 256}
    profile = treeserve.calibrate(client, schema, rows, **keys)
    assert (
        treeserve.evaluate(client, schema, rows, calibration=profile, **keys)
        .fields["city"]
        .accuracy
        == 0.9
    )
    with pytest.raises(treeserve.InvalidRequestError, match="made with chunk_tokens 256"):
        client.decide(schema, ["a"], calibration=profile)
