"""Tokens a second for a plain prefill, ticket12 and one generated stream, beside llama.cpp.

All take turns, so that other work on the machine slows them alike.
"""

import asyncio
import json
import random
import subprocess
import time
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer
from vllm import SamplingParams

from benchmarks.workloads import SMALL_TARGET, Workload, load_workloads
from decision.pipeline import decide
from treepass.frontend.engine import Engine

_PREFILL_TOKENS, _GENERATED_TOKENS = 512, 32
# They fill a CPU's cache, whose pages are slow when first written.
_WARMING_PREFILLS = 8


class Ours:
    def __init__(self, engine: Engine, tickets: Workload) -> None:
        self._engine, self._executor, self._tickets = engine, engine.as_executor(""), tickets
        self._rng = random.Random(0)

    async def warm_up(self) -> None:
        for _ in range(_WARMING_PREFILLS):
            await self._run(_PREFILL_TOKENS, 1)
        await self._decide()  # caches the prefix

    async def measure(self) -> dict[str, float]:
        return {
            "prefill": await _time_rate(self._run(_PREFILL_TOKENS, 1)),
            "ticket12": await _time_rate(self._decide()),
            "generation": await _time_rate(self._run(1, _GENERATED_TOKENS)),
        }

    async def _decide(self) -> int:
        usage = (await decide(self._tickets.request(2), self._executor)).usage
        return usage.context_tokens + usage.scored_rows

    async def _run(self, num_read: int, num_written: int) -> int:
        prompt = self._rng.sample(range(100, self._engine.vocab_size), num_read)
        params = SamplingParams(max_tokens=num_written, temperature=0, ignore_eos=True)
        await self._engine.inputs.run(prompt, params)
        return num_read + num_written - 1


class LlamaCpp:
    def __init__(self, gguf: Path) -> None:
        self._gguf = gguf

    async def measure(self) -> dict[str, float]:
        sizes = f"-p {_PREFILL_TOKENS} -n {_GENERATED_TOKENS} -t {torch.get_num_threads()} -r 1"
        command = ["llama-bench", "-m", self._gguf, "-o", "json", *sizes.split()]
        output = await asyncio.to_thread(subprocess.check_output, command)
        prefill, generation = json.loads(output)
        return {"prefill": prefill["avg_ts"], "generation": generation["avg_ts"]}


async def _time_rate(run_tokens: Awaitable[int]) -> float:
    started = time.perf_counter()
    return await run_tokens / (time.perf_counter() - started)


async def run(
    model: str, engine_args: list[str], ggufs: list[Path], tickets: Workload, runs: int
) -> None:
    benches: dict[str, Ours | LlamaCpp] = {path.name: LlamaCpp(path) for path in ggufs}
    rates = {name: defaultdict(list) for name in [*engine_args, *benches]}
    with ExitStack() as stack:
        for args in engine_args:
            engine = await Engine.start(model, json.loads(args))
            stack.callback(engine.shutdown)
            benches[args] = ours = Ours(engine, tickets)
            await ours.warm_up()
        for _ in range(runs):
            for name, bench in benches.items():
                for work, rate in (await bench.measure()).items():
                    rates[name][work].append(rate)
    for name, own in rates.items():
        print(json.dumps({"of": name} | {work: round(median(own[work]), 1) for work in own}))


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    model: str = SMALL_TARGET,
    engine_args: Annotated[
        list[str] | None, typer.Option(help="A JSON object for each engine. By default, {}.")
    ] = None,
    gguf: Annotated[
        list[Path] | None, typer.Option(help="The same model, for `llama-bench` on the PATH.")
    ] = None,
    runs: int = 5,
) -> None:
    tickets = load_workloads(data, None)["ticket12"]
    asyncio.run(run(model, engine_args or ["{}"], gguf or [], tickets, runs))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
