"""Tokens a second in one engine: a plain prefill, ticket12 and one generated stream.

The first and the last are what `llama-bench` calls pp512 and tg32.
"""

import asyncio
import json
import random
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
from vllm import SamplingParams

from benchmarks.workloads import SMALL_TARGET, Workload, load_workloads
from decision.pipeline import decide
from treepass.frontend.engine import Engine

_PREFILL_TOKENS, _GENERATED_TOKENS = 512, 32
# They fill a CPU's cache, whose pages are slow when first written.
_WARMING_PREFILLS = 10


class Bench:
    """Each method gives the tokens that it ran."""

    def __init__(self, engine: Engine, tickets: Workload) -> None:
        self._engine, self._executor, self._tickets = engine, engine.as_executor(""), tickets
        self._rng = random.Random(0)

    async def prefill(self) -> int:
        await self._run(_PREFILL_TOKENS, 1)
        return _PREFILL_TOKENS

    async def ticket12(self) -> int:
        usage = (await decide(self._tickets.request(2), self._executor)).usage
        return usage.context_tokens + usage.scored_rows

    async def generation(self) -> int:
        await self._run(1, _GENERATED_TOKENS)
        return _GENERATED_TOKENS

    async def measure(self, runs: int) -> dict[str, float]:
        """Call `ticket12` first, to cache its prefix."""
        rates: dict[str, list[float]] = {"prefill": [], "ticket12": [], "generation": []}
        for _ in range(runs):
            for name, own in rates.items():
                started = time.perf_counter()
                own.append(await getattr(self, name)() / (time.perf_counter() - started))
        return {name: round(median(own), 1) for name, own in rates.items()}

    async def _run(self, num_read: int, num_written: int) -> None:
        prompt = self._rng.sample(range(100, self._engine.vocab_size), num_read)
        params = SamplingParams(max_tokens=num_written, temperature=0, ignore_eos=True)
        await self._engine.inputs.run(prompt, params)


async def run(model: str, engine_args: dict, tickets: Workload, runs: int) -> None:
    engine = await Engine.start(model, engine_args)
    try:
        bench = Bench(engine, tickets)
        for _ in range(_WARMING_PREFILLS):
            await bench.prefill()
        await bench.ticket12()
        print(json.dumps({"arithmetic": engine.arithmetic} | await bench.measure(runs)))
    finally:
        engine.shutdown()


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    model: str = SMALL_TARGET,
    engine_args: Annotated[str, typer.Option(help="A JSON object.")] = "{}",
    runs: int = 3,
) -> None:
    asyncio.run(run(model, json.loads(engine_args), load_workloads(data, None)["ticket12"], runs))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
