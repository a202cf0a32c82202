import json

import pytest

from deployments.http.profiles import DecisionReader
from tests.support.calibration import SCHEMA, VERSION_1
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest

PROFILE = json.loads(VERSION_1.read_text())


def body(**keys):
    return json.dumps({"schema": SCHEMA, "contexts": ["a"], "calibration": PROFILE} | keys).encode()


@pytest.fixture
def reader():
    """It has seen the profile."""
    reader = DecisionReader()
    reader.read(body())
    return reader


def test_a_profile_is_parsed_once_for_each_digest(reader):
    first = reader.read(body(contexts=["b"])).calibration
    assert reader.read(bytearray(body(max_error=0.1))).calibration is first
    assert reader.read(body(calibration=PROFILE | {"data_digest": "x"})).calibration != first


@pytest.mark.parametrize(
    "keys",
    [
        {"contexts": ["b"], "coverage": 0.9},
        {"contexts": ["half \ud83d"]},
        {"calibration": None},
        {"schema": {"type": "object", "default": PROFILE}},
    ],
    ids=["plain", "half an emoji", "none", "twice"],
)
def test_a_known_profile_changes_nothing_in_the_request(reader, keys):
    assert reader.read(body(**keys)) == DecisionRequest.from_body(body(**keys))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (body(mode="beam"), "mode: Input should be"),
        (b'{"calibration": 1, ' + body()[1:], "'calibration' appears twice"),
        (body()[:-1], "not valid JSON"),
        (body(calibration={}), "calibration.setup: Field required"),
    ],
    ids=range(4),
)
def test_nor_in_its_errors(reader, data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        reader.read(data)
