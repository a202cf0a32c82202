import json

import pytest

from decision.answers.fields import VariableScores, answer_fields
from decision.schema.parse import parse_schema
from tests.support.command import treeserve
from tests.support.hash_server import serving_hashes
from treeserve.calibration.figures import evaluate
from treeserve.calibration.labels import Labels
from treeserve.calibration.marks import Marks
from treeserve.calibration.report import print_evaluation, write_page

NAME, VALUE = "<b>[red]team", "<script>[/x]"


@pytest.fixture(scope="module")
def evaluation():
    """Sixty rows at 0.95, all right, and forty at 0.65, half of them right."""
    fields = parse_schema({NAME: {"choices": ["billing", VALUE]}})
    marks = Marks(fields)
    for probability, label in [(0.95, 0)] * 60 + [(0.65, 0), (0.65, 1)] * 20:
        scores = {
            fields[0].variables[0].id: VariableScores([probability, 1 - probability], None, 0)
        }
        marks.add(answer_fields(fields, scores, {}), Labels({NAME: frozenset([label])}, True))
    return evaluate(marks, 0.05, 0.95)


def test_figures_are_those_worked_out_by_hand(evaluation):
    figures = evaluation.fields[NAME]
    assert (figures.rows, figures.accuracy) == (100, 0.8)
    assert figures.accuracy_interval == pytest.approx((0.7112, 0.8666), abs=1e-4)
    assert figures.calibration_error == pytest.approx(0.6 * 0.05 + 0.4 * 0.15)
    assert figures.automatable == figures.automatable_in_hindsight == 0.6
    assert figures.risk_coverage == [(0.6, 0), (1, 0.2)]
    assert [dict(c) for c in figures.confusions] == [
        {"label": VALUE, "answer": "billing", "rows": 20}
    ]


def test_names_stay_text_in_the_terminal_and_the_page(evaluation, capsys):
    print_evaluation(evaluation)
    printed, page = capsys.readouterr().out, write_page(evaluation, "<i>.csv")
    assert NAME in printed
    assert VALUE in printed
    assert "&lt;script&gt;" in page
    assert not any(tag in page for tag in ("<b>", "<i>", "<script>"))


def test_the_report_says_what_it_leaves_out_and_how_many_rows_a_proof_takes(tmp_path):
    schema = {"kind": {"const": "a"}, "mood": {"type": "boolean"}}
    rows = [f"Text {n},a" for n in range(30)] + [",a", "~" * 3000 + ",a", "No label,"]
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    (tmp_path / "in.csv").write_text("\n".join(["text,kind", *rows]))
    with serving_hashes() as url:
        arguments = f"evaluate schema.json in.csv --html out.html --url {url}"
        process = treeserve(*arguments.split(), cwd=tmp_path)
    assert process.returncode == 1
    for report in (process.stdout, (tmp_path / "out.html").read_text()):
        assert "Model: hash" in report
        assert "Rows left out because they failed: 2" in report
        assert "Rows left out because they have no label: 1" in report
        assert "Fields left out because they have no labels: mood" in report
        assert "It takes 59 labelled rows to prove an error of 5%" in report
