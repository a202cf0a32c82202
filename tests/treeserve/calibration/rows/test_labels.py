import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from decision.schema.parse import parse_schema
from tests.support.schemas import DEPENDENT
from treeserve.calibration.rows.labels import read_labels
from treeserve.files.source import Sources
from treeserve.files.table import FileError

SCHEMA = {
    "team": {"choices": ["billing", "=sales"]},
    "urgent": {"type": "boolean"},
    "share": {"type": "number", "minimum": 0, "maximum": 1, "step": 0.25},
    "tags": {"multi": True, "choices": ["card", "app"]},
    "plan": {"choices": ["Pro", "PRO"], "nullable": True},
}


@pytest.fixture
def read(tmp_path):
    """Gives each row's labels as values."""

    def read(content, suffix="csv", schema=SCHEMA):
        path = tmp_path / f"in.{suffix}"
        if suffix == "parquet":
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode())
        fields = {field.name: field for field in parse_schema(schema)}
        rows = read_labels(Sources([path]).each[0], [*fields.values()])
        return [
            {n: [fields[n].values[i] for i in sorted(label)] for n, label in row.by_field.items()}
            | {"is_complete": row.is_complete}
            for row in rows
        ]

    return read


def test_labels_that_a_spreadsheet_respelt_are_the_clean_ones(read):
    clean = read(
        '{"text": "a", "team": "billing", "urgent": true, "share": 0.5, "tags": ["card", "app"],'
        ' "plan": null}\n'
        '{"text": "b", "team": "=sales", "urgent": false, "share": 1, "tags": [], "plan": "Pro"}',
        "jsonl",
    )
    assert clean[0] == {
        "team": ["billing"],
        "urgent": [True],
        "share": [0.5],
        "tags": ["card", "app"],
        "plan": [None],
        "is_complete": True,
    }
    assert clean == read(
        "\ufeffMarch\r\n\r\nText;Team;URGENT;Share;Tags;Plan\r\n"
        "a; Billing ;TRUE;0,5;App, card;NULL\r\n\r\nb;'=sales;no;1;[];Pro\r\n"
    )


def test_a_row_may_lack_labels(read):
    assert read("text,team,urgent,plan\na,,1,?\nb,?,,?\n") == [
        {"urgent": [True], "is_complete": False},
        {"is_complete": False},
    ]


def test_an_absent_object_needs_no_labels_for_its_members(read):
    refund = {"type": "object", "properties": {"full": {"type": "boolean"}}}
    schema = {"type": "object", "properties": {"refund": {"anyOf": [refund, {"type": "null"}]}}}
    assert read("text,refund,refund.full\na,false,\nb,true,\n", schema=schema) == [
        {"refund": [False], "is_complete": True},
        {"refund": [True], "is_complete": False},
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,team\na,billing\nb,biling", "line 3: 'team' has 'biling', which is none of 'bil"),
        ("text,plan\na,pro", "'pro', which could be any of 'Pro', 'PRO'"),
        ("text,plan\na,\nb,Pro", "line 2: 'plan' is empty, which could mean null or no label"),
        ("text,tags\na,app\nb,", r"line 3: 'tags' is empty, which could mean \[\] or no label"),
        ('text,share\na,"1,000"', "'1,000', which is none of"),
        ("text,team,team\na,billing,=sales", "'team' has 'billing', '=sales', but takes one"),
        ("text,tags,tags\na,app,\nb,,", r"line 3: 'tags' is empty, which could mean \[\]"),
    ],
)
def test_a_label_in_doubt_is_named(read, content, cause):
    with pytest.raises(FileError, match=cause):
        read(content)


def test_a_child_is_null_where_its_parent_leaves_it_no_choices(read):
    rows = read("text,category,topic,tags\na,spam,,\nb,billing,refund,other\n", schema=DEPENDENT)
    assert [(row["topic"], row["tags"]) for row in rows] == [([None], []), (["refund"], ["other"])]


def test_a_combination_that_the_schema_forbids_names_its_line(read):
    with pytest.raises(FileError, match="line 2: 'topic' cannot be 'crash' where 'category' is"):
        read("text,category,topic\na,billing,crash\n", schema=DEPENDENT)


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        *[
            (cell, ["a", "b"])
            for cell in ["a#b", "a/b", "A + B", "a b", "['a', 'b']", "['a' 'b']", "('a', 'b')"]
        ],
        *[(cell, ["a", "b"]) for cell in ["{a,b}", "[a, b]", '"a", "b"', 'c("a", "b")']],
        ("[np.str_('a'), np.str_('b')]", ["a", "b"]),
        ("array(['a', 'b'], dtype=object)", ["a", "b"]),
        ("('a',)", ["a"]),
        ("set()", []),
        ("c#, a", ["a", "C#"]),
        ("c#", ["C#"]),
        ("it's, really|b", ["b", "it's, really"]),
        (str(["it's, really", "C#"]), ["C#", "it's, really"]),
    ],
)
def test_a_list_is_read_however_it_was_written(read, cell, labels):
    schema = {"tags": {"multi": True, "choices": ["a", "b", "ab", "C#", "it's, really"]}}
    [row] = read(json.dumps({"text": "x", "tags": cell}), "jsonl", schema)
    assert row["tags"] == labels


def test_a_wrong_label_in_a_list_is_named(read):
    with pytest.raises(FileError, match="has 'cart', which is none of"):
        read("text\ttags\na\t['app', 'cart']", "tsv")


@pytest.mark.parametrize(
    "write", [lambda cell: cell, json.dumps, str], ids=["json", "csv", "pandas"]
)
def test_label_studios_export_is_read(read, write):
    cells = {
        "team": {"choices": ["billing"]},
        "tags": {"choices": ["card", "app"]},
        "stars": [{"rating": 4}],
        "share": [{"number": 0.5}],
    }
    line = json.dumps({"text": "x"} | {name: write(cell) for name, cell in cells.items()})
    schema = SCHEMA | {"stars": {"type": "integer", "minimum": 1, "maximum": 5}}
    [row] = read(line, "jsonl", schema)
    assert [row[name] for name in cells] == [["billing"], ["card", "app"], [4], [0.5]]


def class_label(*names):
    return {"_type": "ClassLabel", "names": names}


def as_dataset(cells, feature):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    return pa.table({"text": ["x"] * len(cells), "label": cells}, metadata=metadata)


STARS = {"type": "integer", "minimum": 1, "maximum": 3}
TAGS = class_label("app", "card")


@pytest.mark.parametrize(
    ("field", "feature", "cells", "labels"),
    [
        ({"choices": ["card", "app"]}, TAGS, [0, 1, -1], [["app"], ["card"], None]),
        (SCHEMA["tags"], {"_type": "List", "feature": TAGS}, [[0], []], [["app"], []]),
        (SCHEMA["tags"], [TAGS], [[0, 1]], [["card", "app"]]),
        (STARS, class_label("1", "2", "3"), [1, 2], [[2], [3]]),
        (SCHEMA["urgent"], class_label("yes", "no"), [0, 1], [[True], [False]]),
        (SCHEMA["urgent"], class_label("ham", "spam"), [0, 1, -1], [[False], [True], None]),
        (STARS | {"minimum": -1}, {"_type": "Value", "dtype": "int64"}, [-1, 2], [[-1], [2]]),
    ],
)
def test_hugging_faces_class_numbers_are_read_by_their_names(read, field, feature, cells, labels):
    rows = read(as_dataset(cells, feature), "parquet", {"label": field})
    assert [row.get("label") for row in rows] == labels


def test_a_class_number_is_not_taken_for_a_rating_that_starts_at_one(read):
    table = as_dataset([1, 2], class_label("1 star", "2 stars", "3 stars"))
    with pytest.raises(FileError, match="row 1: 'label' has '2 stars', which is none of"):
        read(table, "parquet", {"label": STARS})
