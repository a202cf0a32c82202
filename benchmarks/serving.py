"""Times ticket12 and chat three ways that take turns on one device: an engine in this process,
treeserve over HTTP, and `vllm serve` over HTTP."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import aiohttp
import typer

from benchmarks.rig import connect, serving, serving_stock
from benchmarks.workloads import PromptVersion, Workload, as_questions, load_workloads
from decision import pipeline
from decision.scoring.executor import Executor
from tokentree.tasks import map_concurrently
from treepass.frontend.engine import Engine
from treeserve_client.wire.request import DecisionRequest

Call = Callable[[list[str]], Awaitable[Any]]


@dataclass(frozen=True)
class Bench:
    engine: Executor | None
    ours: aiohttp.ClientSession
    stock: aiohttp.ClientSession
    tickets: Workload
    contexts: int
    runs: int
    max_tokens: int

    async def one(self) -> dict[str, float]:
        return await self._time(self._deciders, 1, 8 * self.runs)

    async def batch(self) -> dict[str, float]:
        """`/v1/systemone` takes one context, so it gets them all at once in as many requests."""
        return await self._time(self._deciders, self.contexts, self.runs)

    async def clients(self) -> dict[str, float]:
        """64 clients, each with one context at a time."""

        def singly(call: Call) -> Call:
            return lambda texts: map_concurrently(call, [[text] for text in texts], 64)

        calls = {
            name: singly(call) for name, call in self._deciders.items() if "system" not in name
        }
        return await self._time(calls, 512, self.runs)

    async def chat(self) -> dict[str, float]:
        return await self._time(self._chats, 1, self.runs)

    async def chats(self) -> dict[str, float]:
        return await self._time(self._chats, 32, self.runs)

    @property
    def _deciders(self) -> dict[str, Call]:
        keys, questions = self.tickets.keys, as_questions(self.tickets.schema)

        async def ask(session: aiohttp.ClientSession, texts: list[str]) -> None:
            bodies = [{"state": text, "questions": questions} for text in texts]
            await asyncio.gather(*(_post(session, "/v1/systemone", body) for body in bodies))

        async def decide(texts: list[str]) -> None:
            await pipeline.decide(DecisionRequest(**keys, contexts=texts), self.engine)

        return ({"engine": decide} if self.engine else {}) | {
            "decision": lambda t: _post(self.ours, "/v1/decision", keys | {"contexts": t}),
            "systemone": partial(ask, self.ours),
            "vllm_systemone": partial(ask, self.stock),
        }

    @property
    def _chats(self) -> dict[str, Call]:
        async def chat(session: aiohttp.ClientSession, stream: bool, texts: list[str]) -> None:
            keys = {"max_tokens": self.max_tokens, "ignore_eos": True, "stream": stream}
            # Dummy weights choose tokens that have no text, and so would send no chunks.
            keys |= {"temperature": 0, "return_token_ids": True}
            bodies = [keys | {"messages": [{"role": "user", "content": text}]} for text in texts]
            await asyncio.gather(*(_post(session, "/v1/chat/completions", b) for b in bodies))

        return {
            "whole": partial(chat, self.ours, False),
            "vllm_whole": partial(chat, self.stock, False),
            "streamed": partial(chat, self.ours, True),
            "vllm_streamed": partial(chat, self.stock, True),
        }

    async def _time(self, calls: dict[str, Call], count: int, runs: int) -> dict[str, float]:
        """Median milliseconds for `count` new texts, after one round that warms all up."""
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(1 + runs):
            for name, call in calls.items():
                texts, started = self.tickets.take(count), time.perf_counter()
                await call(texts)
                times[name].append(1000 * (time.perf_counter() - started))
        return {name: round(median(samples[1:]), 1) for name, samples in times.items()}


NAMES = ["one", "batch", "clients", "chat", "chats"]


async def _post(session: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> None:
    async with session.post(path, json=body) as response:
        reply = await response.read()
        if not response.ok or b'{"error"' in reply:
            raise RuntimeError(reply)


async def run(
    target: dict[str, Any], port: int, names: list[str], with_engine: bool, **sizes: Any
) -> None:
    model, engine_args = target["model"], target.get("engine_args", {})
    async with AsyncExitStack() as stack:
        # The three start side by side.
        wait_for_stock = stack.enter_context(serving_stock(model, engine_args, port + 1))
        wait_for_ours = stack.enter_context(serving({"target": target}, port))
        executor = None
        if with_engine:
            engine = await Engine.start(model, engine_args)
            stack.callback(engine.shutdown)
            executor = engine.as_executor("")
        await asyncio.gather(asyncio.to_thread(wait_for_stock), asyncio.to_thread(wait_for_ours))

        sessions = [await stack.enter_async_context(connect(p)) for p in (port, port + 1)]
        bench = Bench(executor, *sessions, **sizes)
        for name in names:
            print(json.dumps({"scenario": name} | await getattr(bench, name)()), flush=True)


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    target: Annotated[str, typer.Option(help="The target's config, as JSON.")],
    scenario: Annotated[
        list[str] | None, typer.Option(help=f"Of {NAMES}. By default, all.")
    ] = None,
    contexts: Annotated[int, typer.Option(help="In a batch.")] = 256,
    runs: int = 3,
    engine: Annotated[
        bool, typer.Option(help="Without it, the servers can have more cache.")
    ] = True,
    max_tokens: Annotated[int, typer.Option(help="Of each chat.")] = 256,
    port: Annotated[int, typer.Option(help="`vllm serve` takes the next.")] = 8000,
    prompt_version: PromptVersion = None,
) -> None:
    sizes = {"contexts": contexts, "runs": runs, "max_tokens": max_tokens}
    sizes["tickets"] = load_workloads(data, prompt_version)["ticket12"]
    asyncio.run(run(json.loads(target), port, scenario or NAMES, engine, **sizes))


if __name__ == "__main__":
    typer.run(main)
