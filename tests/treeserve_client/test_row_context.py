import io
import os
from base64 import b64encode
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from treeserve_client.tables.row_context import ContextReader, ContextSpec
from treeserve_client.wire.contexts import make_image_part, write_text
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.limits import MAX_IMAGE_BYTES

CHAT = [{"role": "user", "content": "Hi\r\nyou"}, {"role": "assistant", "content": "Yes?"}]
ROW = {"Subject": "{body}", "body": "a\r\nb", "to": {"tags": ["x", "y"], "a.b": 1}, "to.id": 7}


def read(cells, *columns, folder=None, **spec):
    return ContextReader(ContextSpec(columns, **spec), list(cells), folder).read(cells)


def draw(size=(4, 4)):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_records_and_chats_read_as_the_server_reads_them():
    assert read(ROW, "body", "subject") == write_text({"body": "a\nb", "subject": "{body}"})
    assert read(ROW, "to") == write_text(ROW["to"])
    assert read({"text": CHAT}) == read({"text": np.array(CHAT)}) == write_text(CHAT)
    assert read({"text": [{"role": "owner"}]}) == '[{"role": "owner"}]'


def test_a_template_is_filled_once():
    template = "{{{subject}}} {body} {to.tags[1]}{to.tags.-2}{to.tags.2} {to.id} {to.a.b}"
    assert read(ROW, template=template) == "{{body}} a\nb yx 7 1"
    assert read(ROW, template="{body.__class__}{to.id}") == "7"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{title}", "no column named 'title', but 'Subject', 'body'"),
        ("{body!r}", "no column named 'body!r'"),
        ("{body:>99}", "no column named 'body:>99'"),
        ("{body} {}", "a brace without a name"),
        ("body", "names no column"),
    ],
)
def test_a_bad_template_is_refused_before_any_row(template, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        ContextReader(ContextSpec(template=template), list(ROW))


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("3", [3, 3.0, np.int8(3), np.float32(3), Decimal("3.00"), b"3"]),
        ("19.99", [19.99, np.float32(19.99), Decimal("19.990000000000000000")]),
        ("0", [0.0, Decimal("0E-8")]),
        ("4111111111111111", [4111111111111111.0, Decimal(4111111111111111)]),
        ("12345678901234568", [12345678901234568, Decimal(12345678901234568)]),
        ("true", [True, np.True_]),
        ("", [None, float("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "ns")]),
        ("2024-03-01", [date(2024, 3, 1), datetime(2024, 3, 1), "2024-03-01T00:00:00.000"]),
        (
            "2024-03-01T09:30:00",
            [
                pd.Timestamp(2024, 3, 1, 9, 30),
                np.datetime64("2024-03-01T09:30", "ns"),
                "2024-03-01 09:30:00",
            ],
        ),
        ("2024-03-01T00:00:00Z", [datetime(2024, 3, 1, tzinfo=UTC), "2024-03-01 00:00:00+00:00"]),
    ],
)
def test_a_value_reads_alike_in_every_type(text, cells):
    contexts = {read({"a": "x", "b": cell}, "a", "b") for cell in [text, *cells]}
    assert contexts == {f"a: x\nb: {text}".rstrip()}


def test_a_row_without_words_fails():
    cells = {"a": " ", "b": None, "c": b"\xff"}
    assert str(read(cells, "a", "b")) == str(read(cells, template="A: {a}")) == "the text is empty"
    assert str(read({"text": [{"role": "user", "content": " "}]})) == "the text is empty"
    assert str(read(cells, "c")) == "the text holds bytes that are not UTF-8"


def test_an_image_is_a_path_or_its_bytes(tmp_path):
    (tmp_path / "a.png").write_bytes(data := draw())
    part, url = make_image_part(data), f"data:image/png;base64,{b64encode(data).decode()}"
    for cell in [
        "a.png",
        data,
        url,
        {"bytes": data, "path": "x"},
        {"bytes": None, "path": "a.png"},
    ]:
        assert read({"photo": cell}, image_columns=["photo"], folder=tmp_path) == [part]
    cells = {"photos": [data, data], "scan": None, "Text": "Hi"}
    assert read(cells, image_columns=["photos"]) == [part, part, {"type": "text", "text": "Hi"}]
    assert read(cells, image_columns=["scan"]) == "Hi"


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("lost.png", "'lost.png' cannot be used: No such file"),
        ("notes.png", "is not PNG, JPEG, WebP or GIF: 'notes.png'"),
        ("pipe", "not a regular file"),
        (".", "not a regular file"),
        ("large.png", "the limit is 10,485,760"),
        ("http://images.invalid/a.png", "never fetched"),
        ("loop", "Too many levels of symbolic links"),
        ("../lost.png", "is outside"),
        ("a\0b", "null"),
        (3, "neither a path"),
        (np.zeros((2, 2)), "neither a path"),
        (["a.png"] * 9, "has 9 images"),
        ("", "no image and no text"),
    ],
)
def test_a_bad_image_is_the_rows_error(tmp_path, cell, cause):
    (tmp_path / "notes.png").write_text("P1 1 1 0")
    (tmp_path / "large.png").touch()
    os.truncate(tmp_path / "large.png", MAX_IMAGE_BYTES + 1)
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    assert cause in read({"photo": cell}, image_columns=["photo"], folder=tmp_path).message
