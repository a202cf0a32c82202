import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeserve.files.output import Checkpoint, open_output
from treeserve.files.source import Source
from treeserve.files.table import FileError
from treeserve.files.writing import RowFormat

TEXTS = ["Hi, there; you", 'Say "é"\nagain', "text"]
CLEAN = 'id,text\n1,"Hi, there; you"\n2,"Say ""é""\nagain"\n3,text\n'
GERMAN = 'id;Text \r\n1;"Hi, there; you"\r\n2;"Say ""é""\r\nagain"\r\n3;text\r\n'


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", column=None, encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return [str(text) for _, text in Source.open(path, column, encoding).read_texts()]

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
        CLEAN.replace("\n3", "\n\n,\n3"),
        CLEAN.replace("id,", "id, ").replace("1,", "1, "),
        'TEXT\tid\nHi, there; you\t1\n"Say ""é""\nagain"\t2\ntext\n',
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


def test_json_lines_and_plain_text(read):
    lines = '\ufeff{"Body": "a\\r\\nb"}\r\n\r\n{"Body": 1}\n[\n{"id": 2}\n'
    problems = ["the text is not a string", "the row is not a JSON object", "the text is empty"]
    assert read(lines, "in.JSONL", "body") == ["a\nb", *problems]
    assert read('\ufeffa, "b"\r\n\r\nc', "in.txt") == ['a, "b"', "c"]


def test_a_row_with_too_many_cells_fails_alone(read):
    texts = read("id,text\n1,Hi, there\n2,fine,,\n")
    assert texts == ["the row has 3 cells and the header 2; quote its text", "fine"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "Title\nid;body\n1;a\n", "no column named 'text', but 'id', 'body'"),
        ("in.csv", "", "is empty"),
        ("in.csv", "text,text\na,b\n", "several columns"),
        ("in.csv", "Text,TEXT\na,b\n", "several columns"),
        ("in.csv", 'id,text\n1,a\n2,"open\n3,b\n', "line 3: a quote is misplaced or never closed"),
        ("in.csv", "text\nfine\ncall,text,mail\n", "could each be the header"),
        ("in.csv", "Column:,text\nid,text,date\n1,a,b\n", "could each be the header"),
        ("in.csv", "id,text\n1,a;text;b\n", "could each be the header"),
        ("in.txt", "id\ttext\n1\ta\n", "as a table does"),
        ("in.jsonl", '[\n"a"\n]\n', "no line that is a JSON object"),
        ("in.xlsx", "PK", "must be saved as .csv"),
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
    read = [text.lstrip(" ") for _, text in Source.open(path, None, "utf-8").read_texts()]
    assert read == [text.lstrip(" ") for text in texts]


def test_no_cell_becomes_a_formula():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r1"]
    form = RowFormat(["=h"], ",")
    data = form.write_header() + form.write_rows({"=h": v} for v in [*formulas, -1.5, "-7", "a=b"])
    cells = [cell for [cell] in csv.reader(io.StringIO(data.decode(), newline=""))]
    assert cells == ["'=h", *(f"'{formula}" for formula in formulas), "-1.5", "-7", "a=b"]


def interrupt(path, job):
    with pytest.raises(KeyboardInterrupt), open_output(path, Checkpoint(job=job), False) as output:  # noqa: PT012
        output.append(b"whole\n", 1)
        output.file.write(b"half")
        raise KeyboardInterrupt


def test_a_half_written_batch_is_dropped_on_resuming(tmp_path):
    interrupt(path := tmp_path / "out.csv", {})
    with open_output(path, Checkpoint(job={}), False) as output:
        output.append(b"rest\n", 1)
    assert (path.read_bytes(), output.checkpoint.num_rows) == (b"whole\nrest\n", 2)
    assert list(tmp_path.iterdir()) == [path]


def test_a_version_1_checkpoint_resumes(tmp_path):
    (path := tmp_path / "out.csv").write_bytes(b"abc")
    checkpoint = '{"version":1,"job":{"model":"m"},"num_bytes":2,"num_rows":5,"num_failed":1}'
    (tmp_path / "out.csv.resume").write_text(checkpoint)
    with open_output(path, Checkpoint(job={"model": "m"}), False) as output:
        assert (path.read_bytes(), output.checkpoint.num_rows) == (b"ab", 5)


def test_another_jobs_output_is_left_alone(tmp_path):
    def refusal(job):
        with pytest.raises(FileError) as caught, open_output(path, Checkpoint(job=job), False):
            pass
        return str(caught.value)

    interrupt(path := tmp_path / "out.csv", {"model": "a"})
    assert "begun with a different model" in refusal({"model": "b"})
    with open_output(path, Checkpoint(job={"model": "a"}), False):
        assert "another run" in refusal({"model": "a"})
    assert "already exists" in refusal({"model": "a"})
    assert path.read_bytes() == b"whole\n"


def test_a_job_keeps_the_prompt_version_that_it_began_with(tmp_path):
    interrupt(path := tmp_path / "out.csv", {})
    other = Checkpoint(job={}, prompt_version=2)
    with (
        pytest.raises(FileError, match="different prompt version"),
        open_output(path, other, False),
    ):
        pass
    with open_output(path, Checkpoint(job={}, prompt_version=None), False) as output:
        assert output.checkpoint.prompt_version == 1
