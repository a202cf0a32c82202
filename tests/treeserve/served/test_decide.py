"""`treeserve decide`, with the server's answers as the reference."""

import csv
import json
import signal
import subprocess

import pytest

from tests.support.cluster import SCHEMA, make_contexts, probabilities
from tests.support.command import treeserve
from tests.support.servers import SCRIPTS, wait_for

pytestmark = pytest.mark.usefixtures("key_in_environment")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return tmp_path


def read_csv(path, **options):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **options))


def test_an_excel_file_keeps_its_columns_and_a_bad_row_its_place(server, folder):
    content = '\ufeffMarch;\r\n\r\nKind;Body\r\nx;"two\r\nlines"\r\ny;\r\nz;=1+1\r\n'
    (folder / "in.csv").write_bytes(content.encode())
    arguments = f"decide schema.json in.csv -o out.csv --column body --url {server.url}"
    process = treeserve(*arguments.split())
    assert process.returncode == 1
    assert "1 of 3 rows failed" in process.stderr

    first, bad, last = read_csv(folder / "out.csv", delimiter=";")
    added = ["predicted_kind", "kind_probability", "stars", "stars_probability", "error"]
    assert list(first) == ["Kind", "Body", *added]
    assert (bad["Kind"], bad["stars"], bad["error"]) == ("y", "", "line 6: the text is empty")
    assert last["Body"] == "'=1+1"
    for row, result in zip(
        [first, last], server.decide(SCHEMA, ["two\nlines", "=1+1"]), strict=True
    ):
        kind = result["fields"]["kind"]
        assert row["predicted_kind"] == kind["value"]
        assert float(row["kind_probability"]) == pytest.approx(kind["probability"], abs=2e-4)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_with_no_row_lost_or_doubled(server, folder, stop):
    texts = make_contexts(400, max_words=5)
    (folder / "in.txt").write_text("\n".join(texts))
    arguments = f"decide schema.json in.txt -o out.csv --url {server.url}".split()
    checkpoint = folder / "out.csv.resume"
    with subprocess.Popen([SCRIPTS / "treeserve", *arguments]) as process:
        wait_for(lambda: checkpoint.exists() and json.loads(checkpoint.read_text())["num_rows"])
        process.send_signal(stop)
    assert 0 < len(read_csv(folder / "out.csv")) < len(texts)

    assert treeserve(*arguments).returncode == 0
    rows = read_csv(folder / "out.csv")
    assert [row["text"] for row in rows] == texts
    assert all(row["kind"] for row in rows)
    assert not checkpoint.exists()


def test_the_worker_survives_bad_lines(server):
    good = json.dumps({"schema": SCHEMA, "contexts": ["a"]})
    lines = [good, "{", "", '{"contexts": ["a"]}', "x" * 2**25, good]
    process = treeserve("decide", "--worker", "--url", server.url, input="\n".join(lines))
    first, *bad, last = map(json.loads, process.stdout.splitlines())
    assert [reply["error"]["code"] for reply in bad] == [400, 400, 413]
    assert probabilities(first) == pytest.approx(probabilities(last), abs=1e-4)
    assert process.returncode == 0


def test_json_lines_keep_their_own_keys(server, folder):
    (folder / "in.jsonl").write_text('{"id": [1], "text": "a"}\n{"text": "b"}\n')
    process = treeserve("decide", "schema.json", "in.jsonl", "--url", server.url)
    rows = [json.loads(line) for line in process.stdout.splitlines()]
    assert rows[0]["id"] == [1]
    expected = [result["decision"] for result in server.decide(SCHEMA, ["a", "b"])]
    assert [{name: row[name] for name in SCHEMA} for row in rows] == expected
