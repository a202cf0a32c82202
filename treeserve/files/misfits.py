"""The rows of CSV that a separator or a line break outside quotes has cut in the wrong place."""

from collections.abc import Collection, Iterator
from itertools import chain, pairwise

from treeserve.files.header import TextRow


def find_misfits(
    rows: Iterator[TextRow], header: TextRow, wanted: Collection[int]
) -> Iterator[tuple[TextRow, str | None]]:
    """Each row, with why it cannot be trusted. `wanted` are the indices of a context's columns.

    A row may leave out its last cells, unless it and a neighbour would fit in one row.
    A line that ends with a closing quote never continues below.
    """
    num_columns, num_named, is_spaced = len(header.cells), header.width, header.is_spaced

    def count_gaps(row: TextRow) -> int:
        # A comma with a space after it may belong to the text.
        return sum(is_spaced or not cell.startswith(" ") for cell in row.cells[1:])

    def find_pieces(first: TextRow, second: TextRow) -> tuple[bool, bool]:
        """Whether each may be a piece. A whole row is spared if the break misses its context."""
        is_first_short, is_second_short = (len(own.cells) < num_named for own in (first, second))
        if not (is_first_short or is_second_short) or first.ends_quoted:
            return False, False
        first_cut, second_cut = count_gaps(first), num_columns - 1 - count_gaps(second)
        if first_cut > second_cut:
            return False, False
        return is_first_short or first_cut in wanted, is_second_short or second_cut in wanted

    ends_previous = None
    for row, following in pairwise(chain(rows, [None])):
        assert row
        partner, ends_previous = ends_previous, None
        if following:
            is_start, is_end = find_pieces(row, following)
            partner = partner or (following if is_start else None)
            ends_previous = row if is_end else None
        if len(row.cells) > num_columns and row.width > num_columns:
            yield row, f"has {len(row.cells)} cells and the header {num_columns}; quote its text"
        elif partner:
            advice = f"quote its text, or give each row {num_columns} cells"
            yield row, f"and {partner.place} could be one row with a line break in it; {advice}"
        else:
            yield row, None
