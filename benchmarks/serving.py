"""Times ticket12 and chat three ways that take turns on one device: an engine in this process,
`treeserve serve` and `vllm serve`. Start the two servers beside it, on this machine."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median, quantiles
from typing import Annotated, Any

import aiohttp
import typer

from benchmarks.decision import Bench as EngineBench
from benchmarks.rig import connect, wait_for_answer
from benchmarks.workloads import PromptVersion, Workload, as_questions, load_workloads
from decision.pipeline import decide
from deployments.formats.systemone import answer_system_one
from tokentree.tasks import map_concurrently
from treepass.frontend.engine import Engine
from treeserve_client.wire.request import DecisionRequest

Call = Callable[[list[str]], Awaitable[Any]]


@dataclass(frozen=True)
class Bench:
    engine: Engine | None
    ours: aiohttp.ClientSession
    stock: aiohttp.ClientSession | None
    tickets: Workload
    contexts: int
    runs: int
    max_tokens: int

    async def one(self) -> dict[str, float]:
        return await self._time(self._deciders, 1, 8 * self.runs)

    async def batch(self) -> dict[str, float]:
        return await self._time(self._deciders, self.contexts, self.runs)

    async def clients(self) -> dict[str, float]:
        """64 clients, each with one context at a time."""

        def singly(call: Call) -> Call:
            return lambda texts: map_concurrently(call, [[text] for text in texts], 64)

        calls = {name: singly(call) for name, call in self._deciders.items()}
        return await self._time(calls, 512, self.runs)

    async def questions(self) -> dict[str, float]:
        return await self._time(await self._list_askers(), 1, 8 * self.runs)

    async def many_questions(self) -> dict[str, float]:
        """`/v1/systemone` takes one context, so it gets them all at once in as many requests."""
        return await self._time(await self._list_askers(), self.contexts, self.runs)

    async def beside(self) -> dict[str, float]:
        """One context at a time, while a bulk job runs."""
        send, times = self._deciders["decision"], []
        started = time.perf_counter()
        bulk = asyncio.ensure_future(send(self.tickets.take(4 * self.contexts)))
        while not (await asyncio.wait([bulk], timeout=random.uniform(0.02, 0.1)))[0]:
            times.append(await _time_ms(send, self.tickets.take(1)))
        await bulk
        figures = {"median": median(times), "p95": quantiles(times, n=20, method="inclusive")[-1]}
        figures["bulk"] = 1000 * (time.perf_counter() - started)
        return {name: round(ms, 1) for name, ms in figures.items()}

    async def chat(self) -> dict[str, float]:
        return await self._time(self._chats, 1, self.runs)

    async def chats(self) -> dict[str, float]:
        return await self._time(self._chats, 32, self.runs)

    @cached_property
    def _deciders(self) -> dict[str, Call]:
        keys, executor = self.tickets.keys, self.engine and self.engine.as_executor("")
        calls: dict[str, Call] = {
            "engine": lambda texts: decide(DecisionRequest(**keys, contexts=texts), executor),
            "decision": lambda texts: _post(self.ours, "/v1/decision", keys | {"contexts": texts}),
        }
        return {name: call for name, call in calls.items() if executor or name != "engine"}

    async def _list_askers(self) -> dict[str, Call]:
        questions = as_questions(self.tickets.schema)

        async def ask(session: aiohttp.ClientSession, texts: list[str]) -> None:
            bodies = [{"state": text, "questions": questions} for text in texts]
            await asyncio.gather(*(_post(session, "/v1/systemone", body) for body in bodies))

        askers = {"systemone": partial(ask, self.ours)}
        askers |= {"vllm_systemone": partial(ask, self.stock)} if self.stock else {}
        return askers | ({"floor": await self._make_floor(questions)} if self.engine else {})

    async def _make_floor(self, questions: dict[str, Any]) -> Call:
        bare, asked = EngineBench(self.engine, []), []

        def note(request: DecisionRequest) -> Awaitable[Any]:
            asked.append(request)
            return decide(request, self.engine.as_executor(""))

        await answer_system_one({"state": "Hello", "questions": questions}, note)
        return lambda texts: bare.prefill_floor(asked[0].with_contexts(texts))

    @property
    def _chats(self) -> dict[str, Call]:
        async def chat(session: aiohttp.ClientSession, stream: bool, texts: list[str]) -> None:
            keys = {"max_tokens": self.max_tokens, "ignore_eos": True, "stream": stream}
            # Dummy weights choose tokens that have no text, and so would send no chunks.
            keys |= {"temperature": 0, "return_token_ids": True}
            keys |= {"speculation": False}  # they also repeat themselves, which drafts would guess
            bodies = [keys | {"messages": [{"role": "user", "content": text}]} for text in texts]
            await asyncio.gather(*(_post(session, "/v1/chat/completions", b) for b in bodies))

        sessions = {"": self.ours} | ({"vllm_": self.stock} if self.stock else {})
        return {
            server + kind: partial(chat, session, kind == "streamed")
            for kind in ("whole", "streamed")
            for server, session in sessions.items()
        }

    async def _time(self, calls: dict[str, Call], count: int, runs: int) -> dict[str, float]:
        """Median milliseconds for `count` new texts, after one round that warms all up."""
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(1 + runs):
            for name, call in calls.items():
                times[name].append(await _time_ms(call, self.tickets.take(count)))
        return {name: round(median(samples[1:]), 1) for name, samples in times.items()}


NAMES = ["one", "batch", "clients", "questions", "many_questions", "beside", "chat", "chats"]


async def _time_ms(call: Call, texts: list[str]) -> float:
    started = time.perf_counter()
    await call(texts)
    return 1000 * (time.perf_counter() - started)


async def _post(session: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> None:
    async with session.post(path, json=body) as response:
        reply = await response.read()
        if not response.ok or b'{"error"' in reply:
            raise RuntimeError(reply)


async def run(
    engine_start: Awaitable[Engine] | None, ports: list[int], names: list[str], **sizes: Any
) -> None:
    async with AsyncExitStack() as stack:
        if engine := engine_start and await engine_start:
            stack.callback(engine.shutdown)
        for port in ports:
            body = {"prompt": "Hello", "max_tokens": 1}
            await asyncio.to_thread(wait_for_answer, port, "/v1/completions", body)
        ours, *stock = [await stack.enter_async_context(connect(port)) for port in ports]
        bench = Bench(engine, ours, next(iter(stock), None), **sizes)
        for name in names:
            print(json.dumps({"scenario": name} | await getattr(bench, name)()), flush=True)


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    model: Annotated[
        str | None, typer.Option(help="The servers' own, to time a bare engine too.")
    ] = None,
    engine_args: Annotated[str, typer.Option(help="A JSON object.")] = "{}",
    scenario: Annotated[
        list[str] | None, typer.Option(help=f"Of {NAMES}. By default, all.")
    ] = None,
    contexts: Annotated[int, typer.Option(help="In a batch.")] = 256,
    runs: int = 3,
    max_tokens: Annotated[int, typer.Option(help="Of each chat.")] = 128,
    port: Annotated[int, typer.Option(help="Of `treeserve serve`.")] = 8000,
    vllm_port: Annotated[int | None, typer.Option(help="Of `vllm serve`, if it runs.")] = None,
    prompt_version: PromptVersion = None,
) -> None:
    sizes = {"contexts": contexts, "runs": runs, "max_tokens": max_tokens}
    sizes["tickets"] = load_workloads(data, prompt_version)["ticket12"]
    ports = [port, vllm_port] if vllm_port else [port]
    engine_start = Engine.start(model, json.loads(engine_args)) if model else None
    asyncio.run(run(engine_start, ports, scenario or NAMES, **sizes))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
