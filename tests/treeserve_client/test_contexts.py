"""What callers give as contexts, through the real routes."""

import io
import os
import sqlite3
from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from types import MappingProxyType
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image
from pydantic import BaseModel, SecretStr

from tests.support.hash_server import HashService, serving_hashes
from treeserve_client import Client, Example, InvalidRequestError, NotFoundError, image
from treeserve_client.contexts import to_context
from treeserve_client.wire.contexts import make_image_part
from treeserve_client.wire.limits import MAX_IMAGE_BYTES

SCHEMA = {"kind": {"choices": ["a", "b", "c"]}}
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None}]
ROWS = [
    {"subject": "Bill", "seats": 3, "paid": 1.5, "day": date(2026, 1, 2), "tags": ["x", "y"]},
    {"subject": "Hi", "seats": None, "paid": None, "day": None, "tags": []},
]
ROW_TEXTS = [
    'subject: Bill\nseats: 3\npaid: 1.5\nday: 2026-01-02\ntags: ["x", "y"]',
    "subject: Hi\nseats:\npaid:\nday:\ntags: []",
]


class Message(BaseModel):
    role: str
    content: str | None


@dataclass
class Mail:
    subject: str
    seats: int


class MailModel(BaseModel):
    subject: str
    seats: int


MailTuple = namedtuple("MailTuple", "subject seats")
Tier = Enum("Tier", {"GOLD": "gold"})


def png(colour):
    Image.new("RGB", (4, 4), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def text_part(text):
    return {"type": "text", "text": text}


@pytest.fixture(scope="module")
def client(url):
    with Client(url) as client:
        yield client


@pytest.fixture
def score(client):
    """Gives each context's probabilities, which are a hash of what the model read."""

    def score(texts, **options):
        answers = client.decide(SCHEMA, texts, **options)
        assert [answer.error for answer in answers if answer.error] == []
        return [answer.fields["kind"].probabilities for answer in answers]

    return score


def test_every_kind_of_record_reads_the_same(score):
    keys = {"subject": "Bill", "seats": 3}
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("select 'Bill' as subject, 3 as seats").fetchone()
    kinds = [dict, Mail, MailModel, MailTuple]
    records = [*(kind(**keys) for kind in kinds), MappingProxyType(keys), pd.Series(keys), row]
    assert score(records) == score(["subject: Bill\nseats: 3"]) * len(records)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(ROWS, index=["p", "q"]),
        pd.DataFrame(ROWS).convert_dtypes(),
        pa.Table.from_pylist(ROWS).to_pandas(date_as_object=False),
        pl.DataFrame(ROWS),
        pa.Table.from_pylist(ROWS),
        pa.RecordBatch.from_pylist(ROWS),
    ],
    ids=["pandas", "nullable", "from arrow", "polars", "table", "batch"],
)
def test_a_table_gives_a_record_for_each_row(score, table):
    assert score(table) == score(ROW_TEXTS)


def test_a_tables_32_bit_floats_and_maps_read_as_a_files_do(score):
    table = pa.table({"paid": pa.array([19.99, None], pa.float32()), "seats": [1, 2]})
    frame = table.to_pandas()
    frames = [frame, frame.astype({"paid": "Float32"}), table.to_pandas(types_mapper=pd.ArrowDtype)]
    for own in (table, pl.from_arrow(table), *frames):
        assert score(own) == score(["paid: 19.99\nseats: 1", "paid:\nseats: 2"])
    sizes = pa.array([[("hat", 7)]], pa.map_(pa.string(), pa.int64()))
    assert score(pa.table({"sizes": sizes})) == score([{"sizes": {"hat": 7}}])


def test_a_table_keeps_its_columns_names_and_all_its_rows(client, score):
    assert score(pd.DataFrame({"the body": ["x"], 0: ["y"]})) == score(["the body: x\n0: y"])
    assert len(client.decide(SCHEMA, pa.table({"n": ["x"] * 700}))) == 700
    with pytest.raises(ValueError, match="several columns named 'a'"):
        client.decide(SCHEMA, pd.DataFrame([[1, 2]], columns=["a", "a"]))


@pytest.mark.parametrize("kind", [pd.Series, pl.Series, pa.array, np.array])
@pytest.mark.parametrize("values", [["one", "two"], [CHAT, CHAT[::-1]]])
def test_a_column_gives_its_values(score, kind, values):
    assert score(kind(values)) == score(values)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        *[(v, None) for v in (np.nan, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "s"))],
        (Decimal("NaN"), None),
        (Decimal("12.50"), 12.5),
        (Decimal("0.12345678901234567890"), "0.12345678901234567890"),
        (-np.inf, "-Infinity"),
        (np.int64(3), 3),
        (3.0, 3),
        (np.True_, True),
        (np.array([[1], [2]]), [[1], [2]]),
        (np.datetime64("2026-01-02T03:04:05", "ns"), "2026-01-02T03:04:05"),
        (pd.Timestamp("2026-01-02"), "2026-01-02"),
        (datetime(2026, 1, 2, tzinfo=UTC), "2026-01-02T00:00:00Z"),
        (timedelta(days=2), "P2D"),
        (np.timedelta64(10**9, "ns"), "PT1S"),
        (UUID(int=0), str(UUID(int=0))),
        (Tier.GOLD, "gold"),
        ({"b", "c", "a"}, ["a", "b", "c"]),
        (SecretStr("key"), "**********"),
        ({1: Mail("x", 2)}, {"1": {"subject": "x", "seats": 2}}),
        ("NaN", "NaN"),
    ],
)
def test_a_value_becomes_json(value, plain):
    assert repr(to_context({"key": value})) == repr({"key": plain})


def test_a_chat_may_be_of_models(score):
    assert score([[Message(**message) for message in CHAT]]) == score([CHAT])


def test_images_go_alone_or_with_text(score, tmp_path):
    (path := tmp_path / "red.png").write_bytes(red := png("red"))
    part = make_image_part(red)
    given_and_meant = [
        (image(path), [part]),
        (image(png("blue")), [make_image_part(png("blue"))]),
        (["Look:", image(str(path)), None], [text_part("Look:"), part]),
        ({"id": 1, "photo": image(red)}, [text_part("id: 1\nphoto:"), part]),
        (
            [{"role": "user", "content": [image(red), "Mine"]}],
            [{"role": "user", "content": [part, text_part("Mine")]}],
        ),
    ]
    given, meant = map(score, zip(*given_and_meant, strict=True))
    assert given == meant
    assert given[0] != given[1]


def test_a_bad_item_fails_only_itself(client, tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**40)
    os.mkfifo(tmp_path / "pipe")
    loop = {}
    loop["self"] = loop
    causes = [
        (None, "is missing"),
        (np.nan, "is missing"),
        (7, "of type int"),
        (date(2026, 1, 2), "of type date"),
        (b"text", "holds bytes"),
        ((1, "text"), "with its columns' names"),
        ([], "is empty"),
        ([{"content": "Hi"}], "messages, which have a role"),
        ({"key": object()}, "of type object"),
        (loop, "nested more than 32"),
        (image(tmp_path / "gone.png"), "gone.png', but there is no such"),
        (image("nul\0"), "no such regular file"),
        (image("long" * 100), "cannot be read: File name too long"),
        (image(tmp_path / "huge.png"), "the limit is 10,485,760"),
        (image(tmp_path / "pipe"), "no such regular file"),
        (image(bytes(MAX_IMAGE_BYTES + 1)), "the limit is 10,485,760"),
        ([image(bytes(MAX_IMAGE_BYTES))] * 2, "the limit is 16,777,216"),
        (image(b"words"), "not PNG"),
        ([image(b"")] * 9, "has 9 images"),
        ({"a": {"b": image(b"")}}, "nested too deep"),
    ]
    answers = client.decide(SCHEMA, [text for item, _ in causes for text in (item, "good")])
    assert not any(answer.error for answer in answers[1::2])
    for answer, (_, cause) in zip(answers[::2], causes, strict=True):
        assert isinstance(answer.error, InvalidRequestError)
        assert cause in answer.error.message


def test_what_the_client_lets_through_is_not_too_deep_for_the_server(client):
    records = [{"key": 1}]
    while len(records) < 33:
        records.append({"key": records[-1]})
    assert [not answer.error for answer in client.decide(SCHEMA, records)] == [1] * 30 + [0] * 3


@pytest.mark.parametrize(
    ("lone", "name"),
    [
        ("text", "a string"),
        (b"text", "bytes"),
        (ROWS[0], "a record"),
        (MailModel(subject="x", seats=1), "a record"),
        (MailTuple("x", "y"), "a record"),
        (Mail("x", 1), "a record"),
        (CHAT, "a chat"),
        (np.array(CHAT), "a chat"),
        ([Message(**CHAT[0])], "a chat"),
        ([text_part("Look"), make_image_part(b"")], "a list of content parts"),
        (image(b""), "an image"),
    ],
)
def test_a_lone_context_is_refused_at_once(client, lone, name):
    with pytest.raises(TypeError, match=f"but is {name}; put a single one in a list"):
        client.iter_answers(SCHEMA, lone)


@pytest.mark.parametrize(
    "record", [{"role": "user", "name": "Al"}, {"role": "cook", "content": "CV"}, {"type": "text"}]
)
def test_records_that_only_resemble_a_chat_are_taken(score, record):
    assert len(score([record, record])) == 2


def test_an_iterable_that_only_resembles_a_record_is_taken(score):
    @dataclass
    class Query:
        rows: list

        def keys(self):
            return ["body"]

        def __iter__(self):
            return iter(self.rows)

    assert score(Query(["one", "two"])) == score(["one", "two"])


def test_examples_take_the_same_contexts(client, score):
    def teach(context):
        return score(["text"], examples=[{"context": context, "decision": {"kind": "a"}}])

    assert teach(Mail("Bill", np.int64(3))) == teach("subject: Bill\nseats: 3") != teach(CHAT)
    assert score(["text"], examples=[Example(context=CHAT, decision={"kind": "a"})]) == teach(CHAT)
    with pytest.raises(InvalidRequestError, match=r"examples\[0\].context is missing"):
        teach(pd.NA)
    with pytest.raises(InvalidRequestError, match="takes no image"):
        teach(image(png("red")))


def test_model_chooses_an_adapter(score):
    assert score(["text"], model="legal") != score(["text"]) == score(["text"], model="hash")


@pytest.mark.parametrize("adapters", [{}, {"legal": "1"}])
def test_a_misspelt_model_is_raised(adapters):
    service = HashService()
    service.model = replace(service.model, adapters=adapters)
    with serving_hashes(service) as url, pytest.raises(NotFoundError, match="'legl' does not"):
        Client(url).decide(SCHEMA, ["a", "b"], model="legl")
