"""Examples, dependent fields and reasoning, through the commands and the client."""

import csv
import json
from typing import Literal

import pytest
from pydantic import BaseModel
from scipy.stats import spearmanr

from tests.support.cluster import make_contexts
from tests.support.command import one_line
from tests.support.schemas import DEPENDENT, TOPICS
from tests.treeserve.served.conftest import KEY
from treeserve import Client, Profile

SCHEMA = {name: DEPENDENT[name] for name in ("category", "topic")}
SCHEMA["stars"] = {"type": "integer", "minimum": 1, "maximum": 3}
LABELS = [("billing", "refund", 1), ("technical", "crash", 2), ("spam", None, 3)]
ROWS = [(f"{text} {n}", *LABELS[n % 3]) for n, text in enumerate(make_contexts(43, max_words=3))]
EXAMPLES = [
    {"context": row[0], "decision": dict(zip(SCHEMA, row[1:], strict=True))} for row in ROWS[:3]
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    for name, rows in {"examples": ROWS[:3], "all": ROWS}.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=";").writerows([["Text", *SCHEMA], *rows])
    return folder


def test_a_file_of_examples_gives_what_the_request_does(server, run, folder):
    run("decide examples.csv --examples examples.csv --reasoning-tokens 3 -o out.jsonl")
    rows = map(json.loads, (folder / "out.jsonl").read_text("utf-8").splitlines())
    texts = [example["context"] for example in EXAMPLES]
    results = server.decide(SCHEMA, texts, examples=EXAMPLES, reasoning_tokens=3)
    for row, result in zip(rows, results, strict=True):
        assert (row["reasoning"], row["predicted_topic"]) == (
            result["reasoning"],
            result["decision"]["topic"],
        )
        assert row["topic_probability"] == pytest.approx(
            result["fields"]["topic"]["probability"], abs=1e-3
        )


def test_a_profile_never_holds_out_its_examples_and_needs_them(run, folder):
    process = run("calibrate all.csv --examples examples.csv --held-out 0.5 -o profile.json")
    assert "Rows left out because they are examples: 3" in process.stdout, process.stderr
    assert len(Profile.load(folder / "profile.json").target.holdout.decision.are_right) == 20
    assert "made with other examples" in one_line(run("decide all.csv --calibration profile.json"))

    promise = "--calibration profile.json --coverage 0.8 --examples examples.csv"
    for row in csv.DictReader(run(f"decide all.csv {promise}").stdout.splitlines(), delimiter=";"):
        assert row["predicted_topic"] in TOPICS.get(row["predicted_category"], ["null"])
        assert json.loads(row["topic_set"])


def test_evaluate_leaves_examples_out_and_measures_a_numbers_error(server, run, folder):
    process = run("evaluate all.csv --examples examples.csv --json figures.json")
    assert "Rank" in process.stdout, process.stderr
    figures = json.loads((folder / "figures.json").read_text())
    results = server.decide(SCHEMA, [row[0] for row in ROWS[3:]], examples=EXAMPLES)
    stars, truths = [result["fields"]["stars"] for result in results], [row[3] for row in ROWS[3:]]
    errors = [abs(own["value"] - truth) for own, truth in zip(stars, truths, strict=True)]
    correlation = spearmanr([own["expected_value"] for own in stars], truths).statistic
    assert (figures["example_rows"], figures["fields"]["stars"]["rows"]) == (3, 40)
    assert figures["fields"]["stars"]["mean_error"] == pytest.approx(sum(errors) / 40)
    assert figures["fields"]["stars"]["rank_correlation"] == pytest.approx(correlation, abs=0.01)
    assert "only rows that are examples" in one_line(run("evaluate all.csv --examples all.csv"))


def test_a_bad_example_is_named_by_its_file_and_line(run, folder):
    (folder / "bad.csv").write_text("text,stars\na,1\nb,\n")
    assert "bad.csv: line 3: has no label" in one_line(run("decide all.csv --examples bad.csv"))


def test_the_client_takes_instances_as_examples_and_returns_the_reasoning(server):
    class Ticket(BaseModel):
        team: Literal["time", "billing"]

    keys = {"reasoning_tokens": 4, "examples": [{"context": "a", "decision": {"team": "time"}}]}
    [result] = server.decide(Ticket.model_json_schema(), ["b"], **keys)
    keys["examples"] = [{"context": "a", "decision": Ticket(team="time")}]
    with Client(server.url, api_key=KEY) as client:
        [answer] = client.decide(Ticket, ["b"], **keys)
    assert answer.reasoning == result["reasoning"]
    expected = result["fields"]["team"]["probability"]
    assert answer.probabilities["team"] == pytest.approx(expected, abs=1e-4)
