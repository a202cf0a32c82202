"""A nullable type whose values lack null. Prompt version 1 never offered it, and never will."""

import csv
import json

import pytest

from decision.schema.parse import parse_schema, read_fields
from deployments.page.grammar import write_grammar
from tests.support.command import treeserve
from tests.support.hash_server import serving_hashes
from treeserve_client.wire.request import DecisionRequest

PLAIN = {"type": "string", "enum": ["a", "b"]}
NULLABLE = PLAIN | {"type": ["string", "null"]}


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        (NULLABLE, ["a", "b"]),
        ({"type": ["null", "integer"], "const": 1}, [1]),
        ({"type": ["string", "number", "null"], "enum": ["a", 1]}, ["a", 1]),
        ({"type": ["string", "null"], "allOf": [PLAIN]}, ["a", "b"]),
        ({"type": ["boolean", "null"], "enum": None}, [True, False]),
        (PLAIN | {"x-nullable": True}, ["a", "b"]),
        ({"type": "boolean", "x-nullable": True}, [True, False]),
    ],
)
def test_null_is_offered_from_version_2(spec, values):
    found = [parse_schema({"f": spec}, version)[0].values for version in (1, 2, None)]
    assert found == [values, [*values, None], [*values, None]]


def variant(tag):
    return {"properties": {"kind": {"type": ["string", "null"], "const": tag}}}


@pytest.mark.parametrize(
    "spec",
    [
        {"type": "array", "items": NULLABLE},
        {"type": ["integer", "null"], "enum": [1, 2], "x-aggregate": "mean"},
        NULLABLE | {"enum": ["a", "null"]},
        {"oneOf": [variant("a"), variant("b")]},
        {"properties": {"x": PLAIN}, "x-nullable": True},
    ],
    ids=["label", "mean", "spelt out", "discriminator", "object"],
)
def test_it_is_not_offered_where_it_has_no_place(spec):
    assert parse_schema({"f": spec}, 2) == parse_schema({"f": spec}, 1)


@pytest.mark.anyio
@pytest.mark.parametrize(("version", "same"), [(1, PLAIN), (2, PLAIN | {"nullable": True})])
async def test_a_request_is_answered_under_its_version(decide, version, same):
    found, expected = [await decide({"f": s}, prompt_version=version) for s in (NULLABLE, same)]
    assert found["results"] == expected["results"]
    request = DecisionRequest(contexts=["x"], schema={"f": NULLABLE}, prompt_version=version)
    assert (None in write_grammar(request)["properties"]["f"]["enum"]) == (version == 2)
    assert read_fields(request) == parse_schema({"f": same})


def test_a_version_1_profile_keeps_matching_in_the_commands(tmp_path):
    def run(arguments):
        process = treeserve(*arguments.split(), "--url", url, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return process.stdout

    for name, spec in (("plain", PLAIN), ("nullable", NULLABLE)):
        (tmp_path / f"{name}.json").write_text(json.dumps({"f": spec}))
    rows = "".join(f"Ticket {n},{'ab'[n % 2]}\n" for n in range(40))
    (tmp_path / "in.csv").write_text(f"text,f\n{rows}")
    with serving_hashes() as url:
        # Version 1 has always read the two schemas as one.
        run("calibrate plain.json in.csv -o profile.json --prompt-version 1 --embedder none")
        output = run("decide nullable.json in.csv --calibration profile.json")
        run("evaluate nullable.json in.csv --calibration profile.json")
    answers = [row["predicted_f"] for row in csv.DictReader(output.splitlines())]
    assert len(answers) == 40
    assert set(answers) <= {"a", "b"}
