import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from decision.answers.fields import VariableScores, answer_fields
from decision.schema.parse import parse_schema
from tests.support.command import treeserve
from tests.support.hash_server import serving_hashes
from treeserve.calibration.marks import Marks
from treeserve.calibration.report.figures import WrongAnswer
from treeserve.calibration.report.measuring import measure
from treeserve.calibration.report.text import write_html, write_text
from treeserve.calibration.rows.labels import Labels

NAME, VALUE = "<b>[red]team", "<script>[/x]"
LIST_SPLIT_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), split = [];
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) split.push(word[0]);
    }
  }
  return split;
}"""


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
    return measure(marks, 0.05, 0.95)


def test_figures_are_those_worked_out_by_hand(evaluation):
    figures = evaluation.fields[NAME]
    assert (figures.rows, figures.accuracy) == (100, 0.8)
    assert figures.accuracy_interval == pytest.approx((0.7112, 0.8666), abs=1e-4)
    assert figures.majority_accuracy == evaluation.decision.majority_accuracy == 0.8
    assert [tuple(dict(r).values()) for r in figures.recalls] == [
        (VALUE, 20, 0),
        ("billing", 80, 1),
    ]
    assert figures.calibration_error == pytest.approx(0.6 * 0.05 + 0.4 * 0.15)
    assert figures.automatable == figures.automatable_in_hindsight == 0.6
    assert figures.risk_coverage == [(0.6, 0), (1, 0.2)]
    assert [dict(c) for c in figures.confusions] == [
        {"label": VALUE, "answer": "billing", "rows": 20}
    ]


def test_names_stay_text_in_the_terminal_and_the_page(evaluation):
    printed, page = write_text(evaluation), write_html(evaluation, "<i>.csv")
    assert NAME in printed
    assert VALUE in printed
    assert "&lt;script&gt;" in page
    assert not any(tag in page for tag in ("<b>", "<i>", "<script>"))


@pytest.mark.parametrize("width", [40, 200])
def test_a_field_that_has_one_answer_shows_as_such(evaluation, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    printed, page = write_text(evaluation), write_html(evaluation, "in.csv")
    assert {"Majority", "Calibration", "Automatable"} <= set(printed.split())
    assert printed.count("80.0%") == 2
    assert f'"{VALUE}": 0.0% of 20' in printed
    assert "<th>Majority</th><td>80.0%</td>" in page
    assert "<td>0.0%</td><td>20</td>" in page


def test_a_lists_recall_is_by_label_and_its_majority_by_whole_list():
    fields = parse_schema({"tags": {"multi": True, "choices": ["a", "b"]}})
    chances = zip(fields[0].variables, [[0.9, 0.1], [0.1, 0.9]], strict=True)
    answers = answer_fields(fields, {v.id: VariableScores(p, None, 0) for v, p in chances}, {})
    marks = Marks(fields)
    for label in [[0, 1], [0, 1], [0], []]:
        marks.add(answers, Labels({"tags": frozenset(label)}, True))
    figures = measure(marks, 0.05, 0.95).fields["tags"]
    assert (figures.accuracy, figures.majority_accuracy) == (0.25, 0.5)
    assert [(r.value, r.rows, r.recall) for r in figures.recalls] == [("b", 2, 0), ("a", 3, 1)]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_fits_a_phone_and_splits_no_word(evaluation):
    wrong = WrongAnswer(
        line=1204,
        place="line 1204 of conversations.csv",
        field="responsible_department",
        label="international_transfers",
        answer="subscription_cancellation",
        probability=0.9,
        abstain=None,
        text="Unfortunately my reimbursement never arrived. " * 6,
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 320, "height": 640})
        page.set_content(write_html(evaluation.model_copy(update={"wrong": [wrong]}), "in.csv"))
        assert page.evaluate(LIST_SPLIT_WORDS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 320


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
