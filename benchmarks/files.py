"""Times `treeserve decide` on large files, and finds its peak memory. No model runs."""

import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import typer

from decision.schema.parse import parse_schema

_SCHEMA = {"team": {"choices": ["billing", "technical"]}, "urgent": {"type": "boolean"}}
_DECISION = {"team": "billing", "urgent": True}
_ANSWER = {"probability": 0.9, "scored_nodes": 1, "tree": True, "label_mass": 1}
_USAGE = {"context_tokens": 0, "scored_rows": 0, "prompt_tokens": 0, "cached_tokens": 0}
_RESULT = {
    "decision": _DECISION,
    "fields": {name: {"value": value} | _ANSWER for name, value in _DECISION.items()},
    "usage": _USAGE,
}
_TIMINGS = dict.fromkeys(["prefill_ms", "scoring_ms", "total_ms", "rounds", "per_decision_ms"], 0)
_RESPONSE = {"model": "-", "created": 0, "prompt_version": 2, "usage": _USAGE, "timings": _TIMINGS}
_DESCRIPTION = _RESPONSE | {
    "scoring": "forks",
    "demonstrations": False,
    "fields": [field.describe().model_dump() for field in parse_schema(_SCHEMA)],
    "weights": {},
    "fingerprints": {},
    "warnings": [],
}
# A child's peak begins at its parent's size, so a small process starts the command.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    " print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class _StandIn(BaseHTTPRequestHandler):
    """Gives every context one answer, at once."""

    def do_GET(self) -> None:
        self._reply({"data": [{"id": "-"}]})

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/task":
            self._reply(_DESCRIPTION)
        else:
            self._reply(_RESPONSE | {"results": [_RESULT] * len(request["contexts"])})

    def log_message(self, *_: Any) -> None:
        pass

    def _reply(self, body: dict[str, Any]) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@contextmanager
def _serving() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def make_table(num_rows: int) -> pa.Table:
    """Its texts have 400 characters, and none repeats."""
    draw = random.Random(0)
    texts = [draw.randbytes(200).hex() for _ in range(num_rows)]
    sent = pa.array(range(num_rows), pa.timestamp("ms"))
    return pa.table({"id": range(num_rows), "sent": sent, "text": texts})


def measure(source: Path, output: Path, url: str) -> dict[str, int]:
    (schema := source.with_name("schema.json")).write_text(json.dumps(_SCHEMA))
    treeserve = Path(sys.executable).with_name("treeserve")
    command = [treeserve, "decide", schema, source, "-o", output, "--overwrite", "--url", url]
    started = time.perf_counter()
    peak_kib = int(subprocess.check_output([sys.executable, "-c", _MEASURE, *command]))
    return {
        "input_mb": round(source.stat().st_size / 1e6),
        "peak_mb": round(peak_kib * 1024 / 1e6),
        "seconds": round(time.perf_counter() - started),
    }


def main(
    rows: Annotated[list[int], typer.Option(help="It may be repeated.")] = [100_000, 1_000_000],  # noqa: B006
) -> None:
    with tempfile.TemporaryDirectory() as folder, _serving() as url:
        source, output = Path(folder, "in.parquet"), Path(folder, "out.parquet")
        for num_rows in rows:
            table = make_table(num_rows)
            for group_rows in (10_000, num_rows):
                pq.write_table(table, source, row_group_size=group_rows)
                figures = measure(source, output, url)
                assert pq.read_table(output, columns=["id"])["id"].equals(table["id"])
                case = {"format": "parquet", "rows": num_rows, "group_rows": group_rows}
                print(json.dumps(case | figures), flush=True)
            pyarrow.csv.write_csv(table, source.with_suffix(".csv"))
            figures = measure(source.with_suffix(".csv"), output.with_suffix(".csv"), url)
            print(json.dumps({"format": "csv", "rows": num_rows} | figures), flush=True)


if __name__ == "__main__":
    typer.run(main)
