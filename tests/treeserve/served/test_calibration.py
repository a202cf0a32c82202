"""`calibrate`, `evaluate` and their profile, with the server's own scores behind the labels."""

import csv
import json
from statistics import median

import pytest

from tests.support.cluster import SCHEMA, make_contexts
from tests.support.command import one_line
from tests.treeserve.served.conftest import KEY
from treeserve import Client, Profile


@pytest.fixture(scope="module")
def texts():
    return make_contexts(300, max_words=5)


@pytest.fixture(scope="module")
def folder(server, texts, tmp_path_factory):
    """Labels follow a rule on the scores, which the raw answers do not and a fit can learn."""
    folder = tmp_path_factory.mktemp("calibration")
    chances = [r["fields"]["kind"]["probabilities"] for r in server.decide(SCHEMA, texts)]
    odds = [own["billing"] / own["time"] for own in chances]
    labels = ["TIMER" if own > median(odds) else "billing" for own in odds]
    lines = [f"{text};{label}\r\n" for text, label in zip(texts, labels, strict=True)]
    (folder / "fit.csv").write_text("Text;Kind\r\n" + "".join(lines[:220]), "utf-8-sig")
    (folder / "new.csv").write_text("Text;Kind\r\n" + "".join(lines[220:]), "utf-8-sig")
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    return folder


@pytest.fixture(scope="module")
def profile(run, folder):
    process = run("calibrate fit.csv -o profile.json --embedder none")
    assert process.returncode == 0, process.stderr
    assert "'kind': fitted to its labels" in process.stdout
    assert "'stars': too few labels" in process.stdout
    return folder / "profile.json"


@pytest.mark.usefixtures("profile")
def test_evaluate_shows_what_the_profile_gains_on_new_rows(run, folder):
    assert "Commonest confusions in kind" in run("evaluate new.csv --json plain.json").stdout
    promises = "--calibration profile.json --coverage 0.9 --max-error 0.2"
    run(f"evaluate new.csv {promises} --json fitted.json --html report.html")
    plain, fitted = (
        json.loads((folder / f"{name}.json").read_text())["fields"]["kind"]
        for name in ("plain", "fitted")
    )
    assert plain["rows"] == fitted["rows"] == 80
    assert plain["accuracy"] < 0.6 < 0.85 < fitted["accuracy"] <= fitted["coverage"]
    assert fitted["answered_error"] <= 0.2 < 0.8 <= fitted["answered"]
    assert (folder / "report.html").read_text().count("<svg") == 2


def test_the_command_and_the_client_give_the_same_guarantees(server, run, profile, texts):
    process = run("decide new.csv --calibration profile.json --coverage 0.9 --max-error 0.2")
    assert process.stderr.count("it always abstains") == 1
    rows = csv.DictReader(process.stdout.removeprefix("\ufeff").splitlines(), delimiter=";")
    with Client(server.url, api_key=KEY) as client, pytest.warns(match="field 'stars'"):
        answers = client.decide(
            SCHEMA, texts[220:], calibration=profile, coverage=0.9, max_error=0.2
        )
    for row, answer in zip(rows, answers, strict=True):
        kind = answer.fields["kind"]
        assert float(row["kind_probability"]) == pytest.approx(kind.probability, abs=0.01)
        assert row["predicted_kind"] == json.loads(row["kind_set"])[0]
        assert (row["stars_abstain"], answer.abstain) == ("true", True)


def test_a_trained_format_is_calibrated_and_stays_with_its_profile(server, run, folder, texts):
    process = run("calibrate new.csv -o letters.json --embedder none --prompt-version letters")
    assert process.returncode == 0, process.stderr
    assert Profile.load(folder / "letters.json").setup.prompt_version == "letters"
    process = run("decide new.csv --calibration letters.json -o letters.csv")
    assert process.returncode == 0, process.stderr
    with (folder / "letters.csv").open(encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file, delimiter=";"))
    body = {"schema": SCHEMA, "contexts": texts[220:221]}
    body["calibration"] = json.loads((folder / "letters.json").read_text())
    response = server.post("/v1/decision", json=body).json()
    assert response["prompt_version"] == "letters"
    chance = response["results"][0]["fields"]["kind"]["probability"]
    assert float(row["kind_probability"]) == pytest.approx(chance, abs=0.01)


def test_a_profile_of_other_weights_is_refused(run, profile, folder):
    revision = Profile.load(profile).target.weights.revision
    (folder / "other.json").write_text(profile.read_text().replace(revision, "abc"))
    line = one_line(run("decide new.csv --calibration other.json"))
    assert "made with the target's revision 'abc'" in line


def test_a_cascade_cannot_be_calibrated_without_an_embedder_or_a_drafter(run):
    process = run("calibrate fit.csv -o cascade.json --agreement 0.8 --embedder none")
    assert "drafter: none is configured" in one_line(process)
