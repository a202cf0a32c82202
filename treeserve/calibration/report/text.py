"""An evaluation as plain text, and as HTML."""

import io
import json
from importlib import resources

import jinja2
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from treeserve.calibration.report.figures import Confusion, Evaluation, Figures
from treeserve_client.wire.errors import quote

_DECISION = "(all fields)"
_PADDING = 2
_NUM_WRONG_PRINTED, _MAX_LINES_ON_PAGE = 10, 1000


def write_text(evaluation: Evaluation) -> str:
    """As wide as the terminal."""
    text = io.StringIO()
    console = Console(
        file=text,
        color_system=None,
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
    )
    sections = _list_sections(evaluation)
    rows = [{"Field": name} | _format(figures, evaluation) for name, figures in sections]
    for table in _make_tables(rows, console.width) if rows else []:
        console.print(table)
        console.line()
    for note in _list_notes(evaluation):
        console.print(note, soft_wrap=True)
    for name, figures in sections:
        if figures.recalls:
            console.print(f"\nRecall in {name}, lowest first:")
            for recall in figures.recalls:
                console.print(f"  {_show(recall.value)}: {recall.recall:.1%} of {recall.rows:,}")
        if figures.confusions:
            console.print(f"\nCommonest confusions in {name}:")
            for confusion in figures.confusions:
                console.print(f"  {_describe(confusion)}")
    if wrong := evaluation.wrong[:_NUM_WRONG_PRINTED]:
        console.print(f"\nWrong answers, surest first ({len(wrong)} of {len(evaluation.wrong):,}):")
    for own in wrong:
        how = f"{_show(own.label)} answered as {_show(own.answer)} ({own.probability:.2f})"
        line = f"  {_printable(own.place)}, {_printable(own.field)}: {how}: {quote(own.text, 80)}"
        console.print(line, soft_wrap=True)
    return text.getvalue().removesuffix("\n")


def write_html(evaluation: Evaluation, title: str, *, is_page: bool = True) -> str:
    """A whole page, or else an element for a notebook."""
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    sections = [
        (name, figures, _format(figures, evaluation), map(_describe, figures.confusions))
        for name, figures in _list_sections(evaluation)
    ]
    page: str = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        title=title,
        is_page=is_page,
        sections=sections,
        notes=_list_notes(evaluation),
        evaluation=evaluation,
        wrong=evaluation.wrong[:_MAX_LINES_ON_PAGE],
        warnings=evaluation.warnings[:_MAX_LINES_ON_PAGE],
        show=_show,
    )
    return page


def _make_tables(rows: list[dict[str, str]], width: int) -> list[Table]:
    """One with a column for each figure or, if that is too wide, one for each field."""
    headers = list({header: None for row in rows for header in row})
    columns = [[header, *(row.get(header, "") for row in rows)] for header in headers]
    if sum(max(map(cell_len, column)) + _PADDING for column in columns) <= width:
        return [_make_table(columns)]
    return [_make_table([[*row], [*row.values()]]) for row in rows]


def _make_table(columns: list[list[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    headers, *rows = zip(*columns, strict=True)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _list_notes(evaluation: Evaluation) -> list[str]:
    """What the figures rest on, and what they leave out."""
    notes = [f"Model: {_printable(evaluation.model)}"] if evaluation.model else []
    if evaluation.escalated is not None:
        notes.append(f"Rows that the cascade sent to the target: {evaluation.escalated:.1%}")
    if evaluation.failed_rows:
        notes.append(f"Rows left out because they failed: {evaluation.failed_rows:,}")
    if evaluation.unlabelled_rows:
        notes.append(f"Rows left out because they have no label: {evaluation.unlabelled_rows:,}")
    if evaluation.example_rows:
        notes.append(f"Rows left out because they are examples: {evaluation.example_rows:,}")
    if names := ", ".join(map(_printable, evaluation.unlabelled_fields)):
        notes.append(f"Fields left out because they have no labels: {names}")
    if any(figures.rows < evaluation.rows_needed for _, figures in _list_sections(evaluation)):
        notes.append(
            f"It takes {evaluation.rows_needed:,} labelled rows to prove an error of"
            f" {100 * evaluation.max_error:g}%, even if all are right. With fewer, nothing counts"
            " as automatable."
        )
    return notes


def _list_sections(evaluation: Evaluation) -> list[tuple[str, Figures]]:
    sections = [(_printable(name), figures) for name, figures in evaluation.fields.items()]
    if evaluation.decision and len(sections) > 1:
        sections.append((_DECISION, evaluation.decision))
    return sections


def _format(figures: Figures, evaluation: Evaluation) -> dict[str, str]:
    low, high = figures.accuracy_interval
    cells = {
        "Rows": f"{figures.rows:,}",
        "Accuracy (95%)": f"{figures.accuracy:.1%} ({low:.1%} to {high:.1%})",
        "Majority": f"{figures.majority_accuracy:.1%}",
    }
    if figures.uncorrected_accuracy is not None:
        cells["Uncorrected"] = f"{figures.uncorrected_accuracy:.1%}"
    cells |= {
        "Calibration error": f"{figures.calibration_error:.3f}",
        f"Automatable at {100 * evaluation.max_error:g}% error": (
            f"{figures.automatable:.0%} ({figures.automatable_in_hindsight:.0%} in hindsight)"
        ),
    }
    if figures.f1 is not None:
        cells["F1"] = f"{figures.f1:.3f}"
    if figures.mean_error is not None:
        cells["Mean error"] = f"{figures.mean_error:.3g}"
    if figures.rank_correlation is not None:
        cells["Rank correlation"] = f"{figures.rank_correlation:.3f}"
    if figures.coverage is not None:
        cells["Coverage"] = f"{figures.coverage:.1%} (sets of {figures.set_size:.1f})"
    if figures.answered is not None:
        error = "" if figures.answered_error is None else f" ({figures.answered_error:.1%} wrong)"
        cells["Answered"] = f"{figures.answered:.1%}{error}"
    return cells


def _describe(confusion: Confusion) -> str:
    return f"{_show(confusion.label)} answered as {_show(confusion.answer)}: {confusion.rows:,}"


def _show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
