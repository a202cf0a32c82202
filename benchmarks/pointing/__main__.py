"""Measures answers that point into the text.

The folder holds articles.jsonl, pairs.jsonl, weather-train.jsonl and weather-test.jsonl.
"""

import asyncio
import json
from collections.abc import Awaitable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from benchmarks.pointing.bench import Bench
from benchmarks.pointing.choices import options, pairs, rerank, taxonomy
from benchmarks.pointing.documents import documents, lengths
from benchmarks.pointing.spans import answers, slots
from treepass.frontend.engine import Engine
from treeserve.local.default_model import DEFAULT_MODEL

SCENARIOS = {
    own.__name__: own
    for own in (slots, answers, options, pairs, taxonomy, rerank, documents, lengths)
}


async def run(engine_start: Awaitable[Engine], names: list[str], **settings: Any) -> None:
    engine = await engine_start
    bench = Bench(engine.as_executor(""), **settings)
    try:
        for name in names:
            figures = {key: round(own, 3) for key, own in (await SCENARIOS[name](bench)).items()}
            print(json.dumps({"scenario": name} | figures), flush=True)
    finally:
        engine.shutdown()


def main(
    folder: Path,
    banking77: Annotated[Path | None, typer.Option(help="Its train.csv, for taxonomy.")] = None,
    scenario: Annotated[
        list[str] | None, typer.Option(help=f"Of {[*SCENARIOS]}. By default, all.")
    ] = None,
    split: Literal["train", "test"] = "train",
    rows: Annotated[int, typer.Option(help="Of each scenario.")] = 100,
    model: str = DEFAULT_MODEL,
    engine_args: Annotated[str, typer.Option(help="A JSON object.")] = "{}",
) -> None:
    compact = {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}
    engine_start = Engine.start(model, compact | json.loads(engine_args))
    settings = {"folder": folder, "banking77": banking77, "split": split, "num_rows": rows}
    asyncio.run(run(engine_start, scenario or [*SCENARIOS], **settings))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
