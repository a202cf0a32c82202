import pytest

from tests.support.command import one_line, treeserve
from tests.support.servers import free_port


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("decide", "give SCHEMA and INPUT"),
        ("decide lost.json in.txt", "lost.json: does not exist"),
        ("decide in.txt in.txt", "in.txt: the schema is not valid JSON"),
        ("decide open.json in.txt", "open.json: schema field 'name': free text cannot be"),
        ("decide schema.json in.txt --colum a", "No such option: --colum"),
        ("decide schema.json in.txt --encoding klingon", "no text encoding"),
        ("decide schema.json in.txt -o in.txt", "is the input"),
        ("decide schema.json in.txt -o lost/out.csv", "lost/out.csv: cannot be written"),
        ("decide schema.json in.txt -o out.xlsx", "the output must be .csv"),
        ("decide schema.json in.txt --url localhost:1", "must begin with http://"),
        ("decide schema.json in.txt --url http://127.0.0.1:{port}", "cannot reach"),
        ("decide schema.json in.txt --engine-args [", "--engine-args"),
        ("decide schema.json in.txt --max-error 0.1", "need a calibration profile"),
        ("decide schema.json in.txt --calibration open.json", "open.json: is not a profile"),
        ("decide --worker --layout question", "takes the schema and its options from each line"),
        ("evaluate schema.json in.txt", "has no labels in a column named 'urgent'"),
        ("calibrate schema.json in.txt -o out.json", "calibration needs 20 or more"),
        ("calibrate schema.json in.txt -o schema.json", "is an input"),
        ("decide schema.json in.txt --model http://localhost", "give a server with --url"),
        (
            "calibrate schema.json in.txt -o out.json --agreement 0.9 --embedder none",
            "needs an emb",
        ),
        (
            "calibrate schema.json in.txt -o a --url http://localhost --embedder b",
            "its own embedder",
        ),
        ("suggest schema.json in.txt -o open.json", "already exists"),
        ("suggest schema.json in.txt -o out.csv -n 0", "--rows"),
        ("suggest schema.json in.txt -o out.csv --embedder none", "embedder is set to none"),
        ("serve --port 0", "--port"),
    ],
)
def test_a_bad_argument_gives_one_line(tmp_path, arguments, cause):
    (tmp_path / "schema.json").write_text('{"urgent": {"type": "boolean"}}')
    (tmp_path / "open.json").write_text('{"name": {"type": "string"}}')
    (tmp_path / "in.txt").write_text("Charged twice.")
    assert cause in one_line(treeserve(*arguments.format(port=free_port()).split(), cwd=tmp_path))
    assert len(list(tmp_path.iterdir())) == 3
