import csv
import gzip
import io
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeserve.files.source import Sources
from treeserve.files.table import FileError, ReadOptions
from treeserve.files.writing import RowFormat
from treeserve_client.tables.row_context import ContextSpec

TEXTS = ["Hi, there; you", 'Say "é"\nagain', "text"]
CLEAN = 'id,text\n1,"Hi, there; you"\n2,"Say ""é""\nagain"\n3,text\n'
GERMAN = 'id;Text \r\n1;"Hi, there; you"\r\n2;"Say ""é""\r\nagain"\r\n3;text\r\n'


def read_contexts(path, options):
    rows = Sources([path], options).read_rows()
    return [str(source.read_context(row)) for source, row in rows]


def to_workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", columns=(), encoding="utf-8", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return read_contexts(path, ReadOptions(ContextSpec(columns), encoding, **options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + GERMAN,
        "sep=;\r\n" + GERMAN,
        "Tickets, March;\r\n;\r\n" + GERMAN + ";\r\n\r\n",
        "Text\n\n" + CLEAN,
        '"Export" of May, by us, for you\n' + CLEAN,
        '"Two\nlines",\n' + CLEAN,
        "# Exported: 2024-03-01\n# By: Kim\n" + CLEAN,
        CLEAN.replace("id,text", "id,text,"),
        CLEAN.replace('""é""', r"\"é\""),
        GERMAN.replace('""é""', r"\"é\"").replace(";", "\t").replace("\t you", "; you"),
        CLEAN.replace("\n3", "\n\n,\n3"),
        CLEAN.replace("id,", "id, ").replace("1,", "1, "),
        'TEXT\tid\nHi, there; you\t1\n"Say ""é""\nagain"\t2\ntext\t3\n',
        'text\nHi, there; you\n"Say ""é""\nagain"\ntext\n',
        'id,text\r1,"Hi, there; you"\r2,"Say ""é""\nagain"\r3,text',
    ],
)
def test_files_as_people_save_them_read_as_a_clean_one(read, content):
    assert read(content) == TEXTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_then_read(read, encoding):
    with pytest.raises(FileError, match=r"in\.csv: is not utf-8 text.*--encoding"):
        read(GERMAN.encode(encoding))
    assert read(GERMAN, encoding=encoding) == TEXTS


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_under_the_name_of_json_lines(read, indent):
    assert read(json.dumps([{"text": "a"}, {"text": "b"}], indent=indent), "in.jsonl") == ["a", "b"]


def test_a_name_is_found_however_its_accents_are_stored(read):
    assert read("id,Re\u0301ponse\n1,a\n", columns=["r\u00e9ponse"]) == ["a"]


def test_json_lines_and_plain_text(read):
    lines = '\ufeff{"Body": "a\\r\\nb"}\r\n\r\n{"Body": 1}\n[\n{"id": 2}\n'
    problems = ["the row is not a JSON object", "the text is empty"]
    assert read(lines, "in.JSONL", ["body"]) == ["a\nb", "1", *problems]
    assert read('\ufeffa, "b"\r\n\r\nc', "in.txt") == ['a, "b"', "c"]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("id,type,body\n1,image,a\n2,text,b\n3,link,c\n", "'id', 'type', 'body'"),
        ("id,type,body\n1,text,a\n", "'id', 'type', 'body'"),
        ("Tickets\n\nid;type;body\n\n1;Text;a\n2;link;b\n", "'id', 'type', 'body'"),
        ("id, type, body\n1,text,a\n2,link,b\n", "'id', 'type', 'body'"),
        ("id,type,body\n1,text,Hi, there\n2,link,b\n", "'id', 'type', 'body'"),
        ("id,type,body,\n1,text,a,see this\n2,link,b,\n", "'id', 'type', 'body'"),
        ("id,type,body,note\n1,text,a\n2,link,b\n", "'id', 'type', 'body', 'note'"),
        (",type\n0,text\n1,link\n", "'type'"),
        (",type\r\r\n0,text\r\r\n1,link\r\r\n", "'type'"),
        (",type\n0,link\n\n1,text\n2,link\n", "'type'"),
        ("id,type,body\n\n1,text,a\n2,link,b\n", "'id', 'type', 'body'"),
        ("type\nlink\ntext\nimage\n", "'type'"),
        ("type\nlink\ncall,text,mail\nimage\n", "'type'"),
        ("id;ways\n1;call,text,mail\n2;fax,call,mail\n", "'id', 'ways'"),
    ],
)
def test_a_value_is_never_taken_for_a_columns_name(read, content, names):
    with pytest.raises(FileError, match=f"has no column named 'text', but {names}"):
        read(content)


def test_a_header_stays_one_whatever_the_rows_hold(read):
    assert read(",text\n0,a\n1,text\n2,b\n") == ["a", "text", "b"]
    assert read("id,text\n1,a;text;b\n") == ["a;text;b"]


@pytest.mark.parametrize("title", ["Exported by,Kim,\n", "Ticket,,Dates\n,,\n,,\n", ",,May\n"])
def test_a_title_of_several_cells_is_dropped(read, title):
    assert read(f"{title}id,text,opened,closed,by\n1,a,,,\n2,b,May,,Kim\n") == ["a", "b"]


@pytest.mark.parametrize("titles", [[["Tickets", "", "1 May"]], [["By", "Kim"], ["On", "1 May"]]])
def test_titles_with_fewer_cells_are_dropped_above_an_empty_row(read, titles):
    rows = [*titles, [], ["id", "text", "note"], ["1", "a"], ["2", "b"]]
    saved = "".join(",".join([*row, "", "", ""][:3]) + "\n" for row in rows)
    assert read(saved) == read(to_workbook(rows), "in.xlsx") == ["a", "b"]


def test_a_title_as_wide_as_the_table_is_named(read):
    with pytest.raises(FileError, match=r"but 'By', 'Kim' \(if line 3 is the header, delete what"):
        read("By,Kim\n\nid,text\n1,a\n")


QUALTRICS = [
    ["StartDate", "ResponseId", "Q1"],
    ["Start Date", "Response ID", "Why, or why not?\nSay more, if you like."],
    ['{"ImportId":"startDate","timeZone":"Z"}', '{"ImportId":"_recordId"}', '{"ImportId":"QID1"}'],
    ["2024-03-01 09:30:00", "R_1", " Too slow"],
    ["2024-03-02 10:00:00", "R_2", "Fine"],
]


@pytest.mark.parametrize("kept", [[0, 1, 2], [0, 1], [0, 2], [0]])
def test_qualtrics_header_rows_are_not_answers(read, tmp_path, kept):
    rows = [*(QUALTRICS[n] for n in kept), *QUALTRICS[3:]]
    csv.writer(text := io.StringIO()).writerows(rows)
    assert read(text.getvalue(), columns=["Q1"]) == [" Too slow", "Fine"]
    assert read(to_workbook(rows), "in.xlsx", ["Q1"]) == [" Too slow", "Fine"]


JIRA = [["Labels", "Summary", "Labels", "Labels"], ["ui", "a", "", "bug"], ["", "b", "", ""]]
SAVED_JIRA = {
    "in.csv": "".join(",".join(row) + "\n" for row in JIRA).encode(),
    "in.xlsx": to_workbook(JIRA),
    "in.json": json.dumps({"columns": JIRA[0], "index": [0, 1], "data": JIRA[1:]}).encode(),
}


@pytest.mark.parametrize("name", SAVED_JIRA)
def test_repeated_columns_are_one_list_and_are_all_copied(decide, run, service, folder, name):
    (folder / name).write_bytes(SAVED_JIRA[name])
    first, _ = decide(f"{name} --column summary --column labels")
    assert service.contexts == ['summary: a\nlabels: ["ui", "bug"]', "summary: b\nlabels: []"]
    assert [cell or "" for cell in first.values()][:4] == JIRA[1]
    run(f"decide schema.json {name} --column summary -o out.csv")
    with (folder / "out.csv").open(encoding="utf-8-sig") as file:
        assert [cells[:4] for cells in csv.reader(file)] == JIRA


def test_a_file_of_one_column_is_written_with_commas(run, folder):
    (folder / "in.csv").write_text("text\na;b\nc;d\n")
    assert run("decide schema.json in.csv").out.startswith("text,team,")


def test_a_repeated_key_loses_no_value(read):
    assert read('{"text": "a", "text": "b"}\n', "in.jsonl") == ['["a", "b"]']


@pytest.mark.parametrize(
    ("content", "failed"),
    [
        ("id,text,label\n1,a,x\n2,Hello\nworld,y\n3,b,z\n", [3, 4]),
        ("id,text,label\n1,a,x\n2,Hello\n\nand so\nworld,y\n3,b,z\n", [3, 5, 6]),
        ("id,text,label\n1,a,x\n2,Hello, you\nworld,y\n3,b,z\n", [3, 4]),
        ("id,text,label\n1,a,x\n2,Hello\nworld, again,y\n3,b,z\n", [3, 4]),
        ("id, text, label\n1, a, x\n2, Hello\nworld, y\n3, b, z\n", [3, 4]),
        ("id,text,label,\n1,a,x,\n2,Hello\nworld,y,\n3,b,z,\n", [3, 4]),
        ("id,text\n1,a\n2,Hello\nworld\n3,b\n", [3, 4]),
        ("text\tid\na\t1\nHello\nworld\t2\nb\t3\n", [3, 4]),
        ("text,note\na,Hello\nworld\nb,\n", [3, 4]),
        ("id,text,note\n1,a,Hello\nworld\n2,b,\n", [3]),
        ("id,text,x,y,note\n1,a,x,y\n2,b,x,y\n3,c\n4,d,x,y,z\n", [3, 4]),
        ("id,text,x,note\n1,a,x\n2,b,x\n3,c,x,y\n4,d\n", []),
        ('id,text,note\n1,"a"\n2,"b, c"\n3,"d",x\n', []),
        ('"id","text"\n"1","a"\n\n"Exported in May"\n', []),
        ('id,text\n1,Say "hi"\nagain\n', [2, 3]),
    ],
)
def test_the_pieces_of_a_row_with_an_unquoted_line_break_fail(tmp_path, content, failed):
    (tmp_path / "in.csv").write_text(content)
    rows = [row for _, row in Sources([tmp_path / "in.csv"]).read_rows()]
    assert [row.number for row in rows if row.problem] == failed
    assert all("one row with a line break" in row.problem for row in rows if row.problem)
    assert len(rows) == len(list(filter(None, content.splitlines()))) - 1


def test_a_backslash_escapes_a_quote_only_where_the_file_needs_that(read):
    escaped = 'id,text\n1,"They said \\"soon\\""\n2,C:\\new\n3,"a\\", b \\\\"\n'
    assert (
        read(escaped) == read(escaped, quotes=True) == ['They said "soon"', r"C:\new", 'a", b \\']
    )
    assert read('id,text\n1,"a\\", b"\n') == ['a", b']
    assert read('id,text\n1,"C:\\"\n2,"a \\""b\\"" \\\\"\n') == ["C:\\", r"a \"b\" \\"]


def test_no_quotes_is_advised_only_where_it_would_read_the_file(read):
    with pytest.raises(FileError, match=r"line 2: a quote is misplaced.*give --no-quotes"):
        read('id,text\n1,"Next day" delivery\n')
    with pytest.raises(FileError, match=r"line 3: a quote is misplaced[^-]*$"):
        read('id,text\n1,"a, b"\n2,"cut off')


def test_a_row_with_too_many_cells_fails_alone(read):
    texts = read("id,text\n1,Hi, there\n2,fine,,\n")
    assert texts == ["the row has 3 cells and the header 2; quote its text", "fine"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "Title\nid;body\n1;a\n", "no column named 'text', but 'id', 'body'"),
        ("in.csv", "", "in.csv: is empty"),
        ("in.json", "\n", "in.json: is empty"),
        ("in.csv", "Text,TEXT\na,b\n", "several columns"),
        ("in.csv", 'id,text\n1,a\n2,"open\n3,b\n', "line 3: a quote is misplaced or never closed"),
        ("in.csv", "text\nfine\ncall,text,mail\n", "could each be the header"),
        ("in.csv", "Column:,text\nid,text,date\n1,a,b\n", "could each be the header"),
        ("in.txt", "id\ttext\n1\ta\n", "as a table does"),
        ("in.jsonl", '["a"]\n["b"]\n', "no line that is a JSON object"),
        ("in.json", '[{"text": "a"},', "is not valid JSON"),
        ("in.json", '[[1, "a"]]', "no names for its columns"),
        ("in.json", '{"body": "a"}', "no column named 'text', but 'body'"),
        ("in.json", '{"text": "March", "rows": [{"text": "a"}]}', "could be one row"),
        ("in.json", '{"version": 1, "text": ["a", "b"]}', "could be one row, or hold the rows in"),
        ("in.json", '{"id": [1], "text": ["a", "b"]}', "could be one row, or hold the rows in"),
        ("in.csv.gz", "text\na", "is not a whole gzip file"),
        ("in.csv.gz", gzip.compress(b"text\na", mtime=0)[:-6], "is not a whole gzip file"),
        ("in.xlsx", "PK", "cannot be read as a workbook"),
        ("in.parquet", "PAR1", "cannot be read as Parquet"),
        ("in.pdf", "", "its format must be csv, tsv"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(read, name, content, cause):
    with pytest.raises(FileError, match=cause):
        read(content, name)


@given(st.lists(st.text('ab ,;\t|"\né', min_size=1).filter(str.strip), max_size=5), st.data())
def test_whatever_a_csv_writer_wrote_reads_back(tmp_path_factory, texts, data):
    path = tmp_path_factory.mktemp("csv") / "in.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=data.draw(st.sampled_from(",;\t|")))
        writer.writerows([("id", "text"), *enumerate(texts)])
    assert read_contexts(path, ReadOptions(quotes=True)) == texts


def test_no_cell_becomes_a_formula():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r1"]
    form = RowFormat(["=h"], ",")
    data = form.write_header() + form.write_rows({"=h": v} for v in [*formulas, -1.5, "-7", "a=b"])
    cells = [cell for [cell] in csv.reader(io.StringIO(data.decode(), newline=""))]
    assert cells == ["'=h", *(f"'{formula}" for formula in formulas), "-1.5", "-7", "a=b"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Next day" delivery', "fine"],
        ['"Never again', "Wrong bill"],
        ['It is 24" wide', 'Say "hi"', '""' + " and more"],
        ['"Never again', "Wrong bill", '"Next day" delivery', 'It is only 24"'],
    ],
)
def test_a_tsv_that_does_not_quote_is_read_as_written(read, texts):
    last = "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    first = "".join(f"{text}\t{n}\n" for n, text in enumerate(texts))
    assert read(f"id\ttext\n{last}", "in.tsv") == read(f"text\tid\n{first}", "in.csv") == texts
    assert read("\n".join(["text", *texts]), "in.tsv") == texts


def test_quotes_that_could_swallow_rows_are_never_guessed(read):
    content = 'id\ttext\n1\t"Never again\n2\tWrong bill\n3\tIt is only 24"\n'
    with pytest.raises(FileError, match=r"lines 2 to 4 could be one row .* or 3 rows.*--no-quotes"):
        read(content, "in.tsv")
    assert read(content, quotes=False) == ['"Never again', "Wrong bill", 'It is only 24"']
    assert read(content, quotes=True) == ["Never again\n2\tWrong bill\n3\tIt is only 24"]


def test_a_broken_quote_beside_a_cell_of_several_lines_is_named(read):
    with pytest.raises(FileError, match=r"line 4: a quote is misplaced"):
        read('id\ttext\n1\t"two\nlines"\n2\t"cut off', "in.tsv")


def test_spaces_are_kept_unless_they_come_before_a_quote(read):
    assert read('id,text\n1,  a \n2, "b, c"\n 3,"  d"\n') == ["  a ", "b, c", "  d"]


def test_only_a_whole_column_of_booleans_or_floats_is_respelt(read):
    content = "a,b,c,d\nTrue,3.0,TRUE,3.0\nFALSE,2.5,story,3.10\n"
    assert read(content, columns="abcd")[0] == "a: true\nb: 3\nc: TRUE\nd: 3.0"


@pytest.mark.parametrize(
    "document",
    [
        ["a", "b"],
        {"count": 2, "texts": ["a", "b"]},
        {"links": [{"next": 1}], "data": [{"text": "a"}, {"text": "b"}]},
        {"text": ["a", "b"]},
        {"text": {"0": "a", "1": "b"}},
    ],
)
def test_a_json_document_gives_its_rows(read, document):
    assert read(json.dumps(document, indent=1), "in.json") == ["a", "b"]


def test_a_json_document_may_be_one_row_or_hold_several_tables(read):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    for document in [{"text": chat}, [chat]]:
        assert read(json.dumps(document), "in.json") == ["user: Hi\nassistant: Yes?"]
    parts = [{"type": "text", "text": "a"}]
    assert read(json.dumps({"id": 1, "body": parts}), "in.json", ["body"]) == ["a"]
    versioned = json.dumps({"version": 1, "body": ["a", "b"]})
    assert read(versioned, "in.json", ["body"], sheet="body") == ["a", "b"]
    assert read(f"[{versioned}]", "in.json", ["body"]) == ['["a", "b"]']
    splits = json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}, 3]})
    with pytest.raises(FileError, match=r"each of 'train', 'test'\. Choose with --sheet"):
        read(splits, "in.json")
    assert read(splits, "in.json", sheet="test") == ["b", "the row is not a JSON object"]
