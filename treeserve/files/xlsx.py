"""The cells that an .xlsx file holds, with nothing spent on the empty space between them.

The libraries that read whole sheets fill that space, so one stray cell costs gigabytes. They also
give a formula that was never calculated as an empty cell.
"""

import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_ISO8601
from openpyxl.utils.escape import unescape

from treeserve.files.number_formats import NumberReader, choose_number_reader

SheetRow: TypeAlias = dict[int, Any]
"""The filled cells, by their column."""

# East Asian editions have further dates built in.
_BUILTIN_FORMATS = BUILTIN_FORMATS | dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd")


class Uncalculated(NamedTuple):
    """A formula that a program saved without its value."""

    formula: str


class SheetEntry(NamedTuple):
    name: str
    is_visible: bool
    part: str
    """Its name in the archive."""


class Sheet(NamedTuple):
    """Rows and columns count from 1."""

    rows: dict[int, SheetRow]
    """Those that are not empty."""
    merged_down: dict[tuple[int, int], int]
    """The last row of a merged cell, by its first row and column."""

    def fill_merged(self) -> Iterator[tuple[int, SheetRow]]:
        """The rows, each with the merged cells that reach down into it."""
        reaching: dict[int, tuple[int, Any]] = {}
        for number, cells in self.rows.items():
            reaching = {column: own for column, own in reaching.items() if own[0] >= number}
            yield number, cells | {column: cell for column, (_, cell) in reaching.items()}
            for column, cell in cells.items():
                if last := self.merged_down.get((number, column)):
                    reaching[column] = last, cell


class Workbook:
    """Tags are matched in any namespace, as Strict Open XML has its own."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        # Writers differ on letter case, and on the direction of slashes.
        self._members = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        [main] = self._find_related("", "officeDocument").values()
        book, parts = self._parse(main), self._find_related(main, "worksheet")
        self.sheets = [
            SheetEntry(own.attrib["name"], own.get("state", "visible") == "visible", parts[key])
            for own in book.iterfind("{*}sheets/{*}sheet")
            for name, key in own.items()
            if name.endswith("}id") and key in parts
        ]
        self._strings = [
            _read_text(element)
            for part in self._find_related(main, "sharedStrings").values()
            for element in self._stream(part, "si")
        ]
        is_1904 = any(own.get("date1904") in ("1", "true") for own in book)
        self._epoch = MAC_EPOCH if is_1904 else WINDOWS_EPOCH
        self._is_stale = any(own.get("fullCalcOnLoad") in ("1", "true") for own in book)
        self._read_unstyled = choose_number_reader("General", self._epoch)
        self._readers_by_style: dict[str, NumberReader] = {}
        for part in self._find_related(main, "styles").values():
            self._readers_by_style |= self._read_styles(part)

    def read_sheet(self, entry: SheetEntry, max_rows: int | None = None) -> Sheet:
        sheet, number = Sheet({}, {}), 0
        for element in self._stream(entry.part, "row", "mergeCell"):
            if span := element.get("ref"):
                corners = [coordinate_to_tuple(corner) for corner in span.split(":")]
                sheet.merged_down[corners[0]] = corners[-1][0]
                continue
            number = int(element.get("r", number + 1))
            cells = self._read_row(element)
            if any(str(cell).strip() for cell in cells.values()):
                sheet.rows.setdefault(number, {}).update(cells)
            if len(sheet.rows) == max_rows:
                break
        return sheet

    def _read_row(self, row: Element) -> SheetRow:
        cells, column = {}, 0
        namespace = row.tag.removesuffix("row")
        for element in row.findall(f"{namespace}c"):
            place = element.get("r")
            column = coordinate_to_tuple(place)[1] if place else column + 1
            if (cell := self._read_cell(element, namespace)) != "":
                cells[column] = cell
        return cells

    def _read_cell(self, cell: Element, namespace: str) -> Any:
        kind, value = cell.get("t", "n"), cell.findtext(f"{namespace}v")
        if (inline := cell.find(f"{namespace}is")) is not None:
            return _read_text(inline)
        formula = cell.findtext(f"{namespace}f")
        if formula is not None and not self._is_result(value, kind):
            return Uncalculated(f"={formula}")
        if not value:
            return ""
        match kind:
            case "n":
                return self._readers_by_style.get(cell.get("s", "0"), self._read_unstyled)(value)
            case "s":
                return self._strings[int(value)]
            case "b":
                return value in ("1", "true")
            case "d":
                return from_ISO8601(value)
        return unescape(value)  # a formula's text, or an error such as #N/A

    def _is_result(self, value: str | None, kind: str) -> bool:
        if value == "0":
            # XlsxWriter saves 0 for every formula, and asks the spreadsheet to calculate them.
            return not self._is_stale
        return bool(value) or (value == "" and kind == "str")

    def _read_styles(self, part: str) -> dict[str, NumberReader]:
        styles = self._parse(part)
        formats = _BUILTIN_FORMATS | {
            int(own.attrib["numFmtId"]): own.attrib["formatCode"]
            for own in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        readers = {key: choose_number_reader(own, self._epoch) for key, own in formats.items()}
        return {
            str(index): readers.get(int(style.get("numFmtId", 0)), self._read_unstyled)
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        }

    def _find_related(self, part: str, kind: str) -> dict[str, str]:
        """The parts of one kind that `part` refers to, by their ids."""
        folder, name = posixpath.split(part)
        related = {}
        for relation in self._parse(posixpath.join(folder, "_rels", f"{name}.rels")):
            path = posixpath.normpath(posixpath.join(folder, relation.attrib["Target"])).lstrip("/")
            # Some writers refer to strings or styles that they had no need to write.
            is_unwritten = kind != "worksheet" and path.lower() not in self._members
            if relation.attrib["Type"].endswith(f"/{kind}") and not is_unwritten:
                related[relation.attrib["Id"]] = path
        return related

    def _parse(self, part: str) -> Element:
        return fromstring(self._archive.read(self._members[part.lower()]))

    def _stream(self, part: str, *tags: str) -> Iterator[Element]:
        """Each element is emptied once the next is asked for."""
        endings = tuple(f"}}{tag}" for tag in tags)
        with self._archive.open(self._members[part.lower()]) as file:
            for _, element in iterparse(file):
                if element.tag.endswith(endings):
                    yield element
                    element.clear()


def _read_text(element: Element) -> str:
    """Its runs of rich text are joined, and its phonetic guide is left out."""
    namespace = element.tag[: element.tag.index("}") + 1]
    runs = [element, *element.findall(f"{namespace}r")]
    text: str = unescape("".join(run.findtext(f"{namespace}t", "") for run in runs))
    return text
