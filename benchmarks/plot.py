"""Draws the table of decisions in docs/performance.md. Needs matplotlib."""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib import pyplot

_DOCS = Path(__file__).parents[1] / "docs"


def read_table() -> list[list[str]]:
    lines = (_DOCS / "performance.md").read_text("utf-8").splitlines()
    table = takewhile(bool, dropwhile(lambda line: "| Tree pass |" not in line, lines))
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in table]


def main() -> None:
    [_, *methods], _, *rows = read_table()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "treeserve", "font.size": 9})
    figure, panels = pyplot.subplots(len(rows), figsize=(7, 1.3 * len(rows)), layout="constrained")
    colours = ["#1f6feb" if method == "Tree pass" else "#b0b8c1" for method in methods]
    for panel, [title, *cells] in zip(panels, rows, strict=True):
        bars = panel.barh(methods, [float(cell.replace(",", "")) for cell in cells], color=colours)
        panel.bar_label(bars, [f"{cell} ms" for cell in cells], padding=3)
        panel.set_title(title, loc="left", fontsize=9, fontweight="bold")
        panel.set(xticks=[], xmargin=0.12, frame_on=False)
        panel.tick_params(length=0)
        panel.invert_yaxis()
    figure.savefig(_DOCS / "decisions.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
