import sys

import pytest

from tests.support.caps import run_capped
from treeserve.commands.schemas import load_schema
from treeserve.files.table import FileError
from treeserve_client.wire.limits import MAX_FIELDS, MAX_VALUES

YAML = """
answer: &shared
  choices: [yes, no, on, 2024-03-01, 1:30, 010, =]
again: {<<: *shared, nullable: true}
2024: {type: number, minimum: 0, maximum: 1e0, step: .5}
"""
MODULE = """
from __future__ import annotations
from typing import Literal
from pydantic import BaseModel

print("loading")

class Ticket(BaseModel):
    refund: Refund

class Refund(BaseModel):
    kind: Literal["full", "part"]
"""


@pytest.fixture(autouse=True)
def rows(folder):
    (folder / "in.txt").write_text("Charged twice.")
    yield
    sys.modules.pop("ticket_models", None)


def test_yaml_has_only_jsons_types(run, service, folder):
    (folder / "schema.yml").write_text(YAML)
    run("decide schema.yml in.txt")
    shared = {"choices": ["yes", "no", "on", "2024-03-01", "1:30", "010", "="]}
    assert service.requests[0].schema_ == {
        "answer": shared,
        "again": shared | {"nullable": True},
        "2024": {"type": "number", "minimum": 0, "maximum": 1, "step": 0.5},
    }


@pytest.mark.parametrize("argument", ["ticket_models:Ticket", "app/decision.py:Ticket"])
def test_a_pydantic_model_is_a_schema(run, folder, argument):
    (folder / "app").mkdir()
    for name in ["ticket_models.py", "app/decision.py"]:
        (folder / name).write_text(MODULE)
    before = [*sys.path]
    assert run(f"decide {argument} in.txt").out.startswith("text,refund.kind,")
    assert sys.path == before


@pytest.mark.parametrize(
    ("first", "link"),
    [("[1]", "[*{0}, *{0}]"), ("x" * 9000, "[*{0}, *{0}]"), ("{k: 1}", "{{<<: [*{0}, *{0}]}}")],
    ids=["many values", "a long text", "merges"],
)
def test_aliases_are_counted_before_they_are_written_out(folder, first, link):
    links = "".join(f"a{n + 1}: &a{n + 1} {link.format(f'a{n}')}\n" for n in range(40))
    (folder / "a.yaml").write_text(f"a0: &a0 {first}\n{links}")
    with pytest.raises(FileError, match="too large once its aliases are written out"):
        run_capped(load_schema, "a.yaml", megabytes=50, cpu_seconds=5)


def test_the_largest_list_of_choices_may_be_shared_by_every_field(folder):
    choices = [f"product number {n}" for n in range(MAX_VALUES)]
    aliases = "".join(f"f{n}: *field\n" for n in range(1, MAX_FIELDS))
    (folder / "a.yaml").write_text(f"f0: &field {{choices: {choices}}}\n{aliases}")
    assert list(load_schema("a.yaml").values()) == [{"choices": choices}] * MAX_FIELDS


@pytest.mark.parametrize(
    ("argument", "content", "cause"),
    [
        ("a.yaml", "a: {type: boolean}\n'a': {}", "line 2: a key is not text, or appears twice"),
        ("a.yaml", "a: [", "not valid YAML: line 1"),
        ("a.yaml", "a: !!python/name:len ''", "not valid YAML"),
        ("a.yaml", "a: &a [*a]", "not YAML that JSON can hold"),
        ("a.yaml", "", "a.yaml: is empty"),
        ("a.py", "", "as in a.py:Ticket"),
        ("a.py:Ticket", "Ticket = 1", "has no pydantic model named 'Ticket'"),
        ("a.py:Ticket", "1 / 0", "cannot be loaded: ZeroDivisionError"),
        ("lost_module:Ticket", "", "No module named 'lost_module'"),
    ],
)
def test_a_bad_schema_gives_one_line(run, folder, argument, content, cause):
    (folder / argument.partition(":")[0]).write_text(content)
    assert cause in run(f"decide {argument} in.txt", status=2).err
