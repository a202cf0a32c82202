"""The input, the model or the server changes under a command."""

import json
import os
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from decision.scoring.executor import LocalExecutor
from tests.support.scorer import make_model
from tests.support.tokenizers import byte_level
from treeserve import Client
from treeserve.data.labeller import Labeller
from treeserve.files.output import Output
from treeserve_client import retries
from treeserve_client.tables.row_context import ContextSpec
from treeserve_client.wire.errors import DecisionError, UnavailableError

ROWS = pd.DataFrame({"text": [f"row {n}" for n in range(20)], "team": "billing"})
WRITERS = {
    "in.csv": lambda rows, path: rows.to_csv(path, index=False),
    "in.jsonl.gz": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "in.parquet": lambda rows, path: rows.to_parquet(path, index=False),
}
COMMAND = "decide schema.json in.csv -o"


@pytest.fixture(autouse=True)
def rows(folder, monkeypatch):
    monkeypatch.setattr(retries, "_MAX_WAIT_S", 0)
    ROWS.to_csv("in.csv", index=False)


@pytest.fixture
def before_request(service, monkeypatch):
    """Takes a function, which is called before the first request that has this text.

    With no text, it is called as the task is checked, before any row is sent.
    """

    def schedule(text, change):
        method = "decide" if text else "describe"
        decide, changes = getattr(service, method), [change]

        async def change_and_decide(request):
            if changes and (not text or text in request.contexts):
                changes.pop()()
            return await decide(request)

        monkeypatch.setattr(service, method, change_and_decide)

    return schedule


@pytest.fixture
def interrupt(run, monkeypatch):
    """Runs a command as far as its first batch."""
    append = Output.append

    def append_once(output, *arguments):
        if output.checkpoint.num_rows:
            raise KeyboardInterrupt
        append(output, *arguments)

    def interrupt(arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Output, "append", append_once)
            run(arguments, status=130)

    return interrupt


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("out*")}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("changed", [ROWS[::-1], ROWS[:5]], ids=["sorted", "shorter"])
def test_parquet_is_never_joined_to_other_rows(run, before_request, name, changed):
    WRITERS[name](ROWS, name)
    original, command = Path(name).read_bytes(), f"decide schema.json {name} -o"
    before_request("row 19", lambda: WRITERS[name](changed, name))
    run(f"{command} out.parquet", status=2, cause=f"{name}: has changed since this command began")
    assert not Path("out.parquet").exists()

    Path(name).write_bytes(original)
    run(f"{command} out.parquet")
    run(f"{command} whole.parquet")
    assert pd.read_parquet("out.parquet").equals(pd.read_parquet("whole.parquet"))


def test_an_input_that_is_cut_as_it_is_read_stops_the_command(run, before_request):
    ROWS.assign(padding="x" * 40_000).to_csv("in.csv", index=False)
    before_request("", lambda: ROWS.to_csv("in.csv", index=False))
    run(f"{COMMAND} out.csv", status=2, cause="in.csv: has changed")


def test_an_input_that_only_grows_is_read_as_it_was(run, before_request):
    before_request("", lambda: pd.concat([ROWS, ROWS]).to_csv("in.csv", index=False))
    run(f"{COMMAND} out.parquet")
    assert pd.read_parquet("out.parquet")["text"].tolist() == ROWS["text"].tolist()


def test_suggest_does_not_write_other_rows_than_it_chose(run, service, monkeypatch):
    ROWS[["text"]].to_csv("in.csv", index=False)
    embed = service.embed

    async def sort_and_embed(data):
        ROWS[["text"]][::-1].to_csv("in.csv", index=False)
        return await embed(data)

    monkeypatch.setattr(service, "embed", sort_and_embed)
    run("suggest schema.json in.csv -o out.csv", status=2, cause="in.csv: has changed")
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@pytest.mark.parametrize(("key", "value"), [("revision", "2"), ("quantization", "fp8")])
def test_other_weights_of_one_name_do_not_resume(
    run, interrupt, service, folder, monkeypatch, name, key, value
):
    interrupt(f"{COMMAND} {name}")
    unfinished = read_files(folder)
    monkeypatch.setattr(service, "model", make_model(**{key: value}))
    run(f"{COMMAND} {name}", status=2, cause=f"a different model: the target's {key} was")
    assert read_files(folder) == unfinished
    run(f"{COMMAND} {name} --overwrite")
    assert len(service.contexts) == len(ROWS)
    assert list(read_files(folder)) == [name]


def test_a_retrained_adapter_does_not_resume(run, interrupt, service, monkeypatch):
    interrupt(command := f"{COMMAND} out.csv --adapter legal")
    monkeypatch.setattr(service, "model", replace(service.model, adapters={"legal": "3"}))
    run(command, status=2, cause="the target's adapter was '1', and is '3'")


def test_the_same_weights_resume_under_another_name(run, interrupt, service, monkeypatch):
    interrupt(f"{COMMAND} out.csv")
    monkeypatch.setattr(type(service), "list_models", lambda _: ["renamed"])
    run(f"{COMMAND} out.csv")
    assert "row 0" not in service.contexts


def test_a_model_that_is_replaced_midway_stops_the_command(
    run, before_request, service, monkeypatch
):
    other = make_model(revision="2")
    before_request("row 19", lambda: monkeypatch.setattr(service, "model", other))
    run(f"{COMMAND} out.csv", status=2, cause="replaced during the run: the target's revision")
    assert not Path("out.csv").exists() or "row 19" not in Path("out.csv").read_text()


def test_a_model_that_is_replaced_midway_fails_a_ray_data_actor(service, folder, monkeypatch):
    task, batch = {"schema": {"urgent": {"type": "boolean"}}}, pa.table({"text": ["a"]})
    connect, service.requests = partial(Client, service.url), []
    labeller = Labeller(connect, task, ContextSpec(), folder, False)
    labeller(batch)
    monkeypatch.setattr(service, "model", make_model(revision="2"))
    with pytest.raises(DecisionError, match="replaced during the run"):
        labeller(batch)


def make_outage(patch, is_down):
    """`is_down` takes a shard's texts."""
    score, decode = LocalExecutor.score, byte_level().decode

    async def score_unless_down(executor, shard, *arguments):
        if is_down(" ".join(map(decode, shard.contexts))):
            raise UnavailableError("the model failed to start")
        return await score(executor, shard, *arguments)

    patch.setattr(LocalExecutor, "score", score_unless_down)


@pytest.mark.parametrize("command", [f"{COMMAND} out.csv", "evaluate schema.json in.csv"])
def test_an_outage_that_passes_fails_no_row(run, service, monkeypatch, command):
    shards = count()
    make_outage(monkeypatch, lambda texts: "row" in texts and 4 < next(shards) < 30)
    run(command)
    assert len(service.contexts) > len(ROWS)


def test_an_outage_that_lasts_stops_resumably(run, service, monkeypatch):
    with monkeypatch.context() as patch:
        make_outage(patch, lambda texts: "row 19" in texts)
        run(f"{COMMAND} out.csv", status=2, cause="failed to start. The same command resumes.")
    run(f"{COMMAND} out.csv")
    assert "row 0" not in service.contexts
    run(f"{COMMAND} whole.csv")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize("name", ["out.csv", "out.json.gz", "out.parquet"])
@pytest.mark.parametrize("flag", ["--overwrite", ""])
def test_an_old_file_stays_until_the_new_one_is_whole(run, interrupt, service, folder, name, flag):
    Path(name).write_bytes(b"old")
    refused = f"{COMMAND} {name} --overwrite --instructions {'long' * 1000}"
    run(refused, status=2, cause="tokens")
    assert read_files(folder) == {name: b"old"}

    interrupt(f"{COMMAND} {name} --overwrite")
    unfinished = read_files(folder)
    assert unfinished[name] == b"old"
    run(refused, status=2, cause="tokens")
    assert read_files(folder) == unfinished

    run(f"{COMMAND} {name} {flag}")
    assert "row 0" not in service.contexts
    run(f"{COMMAND} whole.{name}")
    assert read_files(folder) == {name: Path(f"whole.{name}").read_bytes()}


@pytest.mark.parametrize("name", ["in.xlsx", "in.json"])
def test_an_input_that_an_older_release_read_otherwise_begins_anew(run, interrupt, name):
    ROWS.to_excel("in.xlsx", index=False)
    ROWS.assign(n=1)[["n", "text", "n"]].to_json("in.json", orient="split")
    interrupt(command := f"decide schema.json {name} -o out.csv")
    path = Path("out.csv.resume")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 1, "num_rows": 7}))
    run(command)
    assert pd.read_csv("out.csv")["text"].tolist() == ROWS["text"].tolist()
    assert not path.exists()


def test_a_stream_is_refused_as_an_output(run, folder):
    os.mkfifo("pipe.csv")
    Path("stdout.csv").symlink_to("/dev/stdout")
    for name in ["pipe.csv", "stdout.csv"]:
        run(f"{COMMAND} {name}", status=2, cause="is a stream. Leave out -o")
    assert not list(folder.glob("*.resume"))


def test_a_read_only_folder_is_refused_before_any_row_is_scored(run, service, folder, monkeypatch):
    Path("profile.json").write_text("old")
    # A mode would not stop root.
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).resolve() != folder.resolve())
    run("calibrate schema.json in.csv -o profile.json", status=2, cause="its folder is read-only")
    assert not service.requests
