"""A sheet reads as it shows, and costs only what its filled cells do."""

import csv
import io
from datetime import date, datetime, time, timedelta
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pyarrow.parquet as pq
import pytest
from openpyxl.utils.datetime import MAC_EPOCH
from openpyxl.xml.constants import SHEET_MAIN_NS

from tests.support.caps import run_capped
from treeserve.files.source import Sources
from treeserve.files.table import FileError

SHEET = "xl/worksheets/sheet1.xml"


def save(path, rows, *, merged=(), formats=None, cells=None, epoch=None):
    book = openpyxl.Workbook()
    book.epoch = epoch or book.epoch
    for row in rows:
        book.active.append(row)
    for place, value in (cells or {}).items():
        book.active[place] = value
    for place, number_format in (formats or {}).items():
        book.active[place].number_format = number_format
    for span in merged:
        book.active.merged_cells.add(span)
    book.save(path)
    return path


def respell(path, changes):
    """Edits the XML, for what other programs write and openpyxl does not."""
    with ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in changes.items():
        assert any(old in text for text in parts.values()), old
        parts = {name: text.replace(old, new) for name, text in parts.items()}
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


def read(path):
    return {row.number: row.cells for _, row in Sources([path]).read_rows()}


def test_errors_are_text_and_a_formula_without_a_value_fails_only_if_it_is_read(
    decide, service, folder
):
    rows = [["text", "n"], ["#NAME?"], ["a", "#N/A"], ["=B3", "=1+1"], ["b", "=2+2"], ["c", 5]]
    save(folder / "in.xlsx", rows)
    rows = decide("in.xlsx", status=1)
    assert [(row["text"], row["n"]) for row in rows] == [
        ("#NAME?", None),
        ("a", "#N/A"),
        ("=B3", "=1+1"),
        ("b", "=2+2"),
        ("c", 5),
    ]
    assert service.contexts == ["#NAME?", "a", "b", "c"]
    assert rows[2]["error"].startswith(
        "row 4: the row has a formula without a saved value in 'text'"
    )


def test_a_formula_reads_as_its_saved_value(tmp_path):
    path = save(tmp_path / "in.xlsx", [["text", "n"], ["=A", "=B"], ["=C"]])
    changes = {
        "><f>A</f><v />": ' t="str"><f>A</f><v>hi</v>',
        "<f>B</f><v />": "<f>B</f><v>2.5</v>",
        "><f>C</f><v />": ' t="str"><f>C</f><v></v>',
    }
    assert read(respell(path, changes)) == {2: {"text": "hi", "n": 2.5}}


def test_a_zero_is_no_value_where_the_workbook_waits_to_be_calculated(tmp_path):
    path = save(tmp_path / "in.xlsx", [["text", "n"], ["=A", 0]])
    respell(path, {"<f>A</f><v />": "<f>A</f><v>0</v>"})
    assert read(path) == {2: {"text": "=A", "n": 0}}
    assert read(respell(path, {' fullCalcOnLoad="1"': ""})) == {2: {"text": 0, "n": 0}}


def test_a_cell_merged_down_is_in_each_of_its_rows(tmp_path):
    rows = [["text"], ["id", "text", "more"], [1, "a"], [2], [3, "b"], [4], [5, "tall"]]
    merged = ["A1:C1", "B3:B4", "B5:C5", "A7:A8", "B7:B8"]
    found = read(save(tmp_path / "in.xlsx", rows, merged=merged))
    assert [list(cells.values()) for cells in found.values()] == [
        [1, "a", None],
        [2, "a", None],
        [3, "b", None],
        [4, None, None],
        [5, "tall", None],
    ]


def test_a_header_may_be_merged_down(tmp_path):
    rows = [["text", "Customer"], [None, "name", "tier"], ["a", "Acme", "gold"]]
    path = save(tmp_path / "in.xlsx", rows, merged=["A1:A2", "B1:C1"])
    assert read(path) == {3: {"text": "a", "name": "Acme", "tier": "gold"}}
    rows = [["id", "Ticket"], [None, "text", "tier"], [1, "a", "gold"]]
    path = save(tmp_path / "in.xlsx", rows, merged=["A1:A2", "B1:C1"])
    assert read(path) == {3: {"id": 1, "text": "a", "tier": "gold"}}


PHONE = r"[<=9999999]###\-####;\(###\)\ ###\-####"
NUMBERS = [
    (2134, "00000", "02134"),
    (902101, "00000", "902101"),
    (0, "000", "000"),
    (21341234, r"00000\-0000", "02134-1234"),
    (2134, "[<=99999]00000;00000-0000", "02134"),
    (21341234, "[<=99999]00000;00000-0000", "02134-1234"),
    (42, '[Blue]"INV. "0000_)', "INV. 0042"),
    (612345678, '0#" "##" "##" "##" "##', "06 12 34 56 78"),
    (5550123, PHONE, "555-0123"),
    (2025550123, PHONE, "(202) 555-0123"),
    (4111111111111111, "General", 4111111111111111),
    (4.11111111111111e18, "0", 4111111111111110000),
    (1e300, "General", 1e300),
    (2.5, "000", 2.5),
    (3, "0.00", 3),
    (1234, "#,##0", 1234),
    (1234, r"#\ ##0", 1234),
    (19.999, '#,##0.00 "days"', 19.999),
    (0.25, "0%", 0.25),
    (45352, "d mmm", date(2024, 3, 1)),
    (45352.5, "yyyy-mm-dd", datetime(2024, 3, 1, 12)),
    (0.5, "h:mm", time(12)),
    (1.5, "[h]:mm", timedelta(hours=36)),
    (10**9, "yyyy-mm-dd", 10**9),
]


def test_a_code_is_the_text_that_it_shows_and_an_amount_keeps_every_digit(tmp_path):
    rows = [["text", *range(len(NUMBERS))], ["a", *(number for number, _, _ in NUMBERS)]]
    formats = {f"{chr(ord('B') + n)}2": own for n, (_, own, _) in enumerate(NUMBERS)}
    _, *cells = read(save(tmp_path / "in.xlsx", rows, formats=formats))[2].values()
    assert list(map(repr, cells)) == [repr(shown) for _, _, shown in NUMBERS]


def test_ids_and_postcodes_reach_the_model_and_every_output_whole(run, service, folder):
    save("in.xlsx", [["text", "id", "zip"], ["a", 4111111111111111, 2134]], formats={"C2": "00000"})
    [row] = csv.DictReader(io.StringIO(run("decide schema.json in.xlsx").out))
    assert (row["id"], row["zip"]) == ("4111111111111111", "02134")
    run("decide schema.json in.xlsx --column id --column zip -o out.parquet")
    assert service.contexts == ["id: 4111111111111111\nzip: 02134"]
    [row] = pq.read_table("out.parquet", columns=["id", "zip"]).to_pylist()
    assert repr(row) == "{'id': 4111111111111111, 'zip': '02134'}"


@pytest.mark.parametrize(
    "changes",
    [
        {
            "schemas.openxmlformats.org/spreadsheetml/2006": "purl.oclc.org/ooxml/spreadsheetml",
            "schemas.openxmlformats.org/officeDocument/2006": "purl.oclc.org/ooxml/officeDocument",
        },
        {' r="A1"': "", ' r="B1"': "", ' r="A2"': "", ' r="B2"': "", ' r="2"': ""},
        {"<t>ab": "<r><t>a</t></r><rPh><t>guide</t></rPh><r><t>b", "c</t>": "c</t></r>"},
        {'<dimension ref="A1:B2"': '<dimension ref="A1"', "<fill>": "<fill odd='1'>"},
        {f'Target="/{SHEET}"': 'Target="Worksheets/Sheet1.xml"'},
    ],
    ids=["strict", "no places", "rich text", "sloppy", "letter case"],
)
def test_other_programs_workbooks_read_the_same(tmp_path, changes):
    rows = [["text", "due"], ["ab_x000D_\n_x005F_x0041_c", date(2024, 3, 1)]]
    path = respell(save(tmp_path / "in.xlsx", rows, epoch=MAC_EPOCH), changes)
    assert read(path) == {2: {"text": "ab\r\n_x0041_c", "due": date(2024, 3, 1)}}


def test_texts_may_be_in_a_shared_table_as_excel_saves_them(tmp_path):
    relation = '<Relationship Type="x/sharedStrings" Target="/xl/strings.xml" Id="s"/>'
    path = save(tmp_path / "in.xlsx", [["text"], [1], [0]])
    respell(path, {'Id="rId3" /></Relationships>': f'Id="rId3"/>{relation}</Relationships>'})
    assert read(path) == {2: {"text": 1}, 3: {"text": 0}}

    with ZipFile(respell(path, {'t="n"': 't="s"'}), "a") as archive:
        strings = "<si><t>a</t></si><si><r><t>b </t></r><r><t>c</t></r></si>"
        archive.writestr("xl/strings.xml", f'<sst xmlns="{SHEET_MAIN_NS}">{strings}</sst>')
    assert read(path) == {2: {"text": "b c"}, 3: {"text": "a"}}


def test_a_stray_cell_or_a_vast_merge_costs_nothing(tmp_path):
    path = save(tmp_path / "in.xlsx", [["text"], ["a"]], cells={"CQ1048576": "x"})
    merge = '<mergeCells><mergeCell ref="A2:CP1048575"/></mergeCells>'
    respell(path, {"</sheetData>": f"</sheetData>{merge}"})
    assert run_capped(read, path, megabytes=50, cpu_seconds=5) == {
        2: {"text": "a", "": None},
        1048576: {"text": None, "": "x"},
    }


def test_a_table_past_the_limit_is_refused_before_it_is_filled(tmp_path):
    diagonal = "".join(
        f'<row><c r="{openpyxl.utils.get_column_letter(n)}{n}"><v>1</v></c></row>'
        for n in range(2, 10_002)
    )
    path = respell(save(tmp_path / "in.xlsx", [["text"]]), {"</row>": f"</row>{diagonal}"})
    with pytest.raises(FileError, match="100,010,000 cells; the limit is 100,000,000"):
        run_capped(read, path, megabytes=50, cpu_seconds=5)


@pytest.mark.parametrize(
    "changes",
    [{"</sheetData>": ""}, {"<v>7</v>": "<v>x</v>"}, {f"/{SHEET}": "/gone.xml"}, {'"B2"': '"2"'}],
)
def test_a_damaged_workbook_is_refused_in_one_line(run, folder, changes):
    respell(save(folder / "in.xlsx", [["text", "n"], ["a", 7]]), changes)
    assert (
        "in.xlsx: cannot be read as a workbook" in run("decide schema.json in.xlsx", status=2).err
    )
