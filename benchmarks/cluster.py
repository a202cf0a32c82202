"""Measures two replicas behind a router, over HTTP, with the ticket12 workload."""

import asyncio
import json
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.rig import AT_RANDOM, Client, connect, find_processes, measure_mib, serving
from benchmarks.workloads import PromptVersion, Workload, load_workloads
from tokentree.tasks import map_concurrently

_BLOCK_SIZE = 16
_QUEUE_TOKENS = 600_000
Figures = dict[str, Any]


@asynccontextmanager
async def repeating(action: Callable[[], Awaitable[Any]], num_clients: int) -> AsyncIterator[None]:
    async def repeat() -> None:
        while True:
            await action()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(repeat()) for _ in range(num_clients)]
        yield
        for task in tasks:
            task.cancel()


@dataclass(frozen=True)
class Scenarios:
    client: Client
    tickets: Workload
    messages: Workload
    cache_tokens: int
    step_tokens: int
    soak_s: float

    async def affinity(self) -> Figures:
        """Half as many schemas again as one replica's cache holds, asked for at random."""
        usage = (await self.client.decide(self.messages.take(1)))["usage"]
        num_schemas = round(1.5 * self.cache_tokens / usage["prompt_tokens"])

        async def hit_rate(id_prefix: str) -> float:
            async def ask(number: int) -> float:
                instructions = f"Desk {number} of {id_prefix or 'affinity'}."
                contexts = self.messages.take(1)
                reply = await self.client.decide(contexts, id_prefix, instructions=instructions)
                usage = reply["usage"]
                return usage["cached_tokens"] / (usage["prompt_tokens"] - usage["context_tokens"])

            order = random.Random(0).choices(range(num_schemas), k=4 * num_schemas)
            shares = await map_concurrently(ask, [*range(num_schemas), *order], 2)
            return np.mean(shares[num_schemas:])

        by_prefix, at_random = await hit_rate(""), await hit_rate(AT_RANDOM)
        return {"schemas": num_schemas, "hit_rate": by_prefix, "hit_rate_at_random": at_random}

    async def latency(self) -> Figures:
        """One context at a time, on an idle cluster and beside a bulk job."""

        async def measure_p95() -> float:
            times = []
            for _ in range(60):
                await asyncio.sleep(random.uniform(0, 0.05))
                times.append(await self.client.time_ms(self.tickets.take(1)))
            return np.quantile(times, 0.95)

        idle = await measure_p95()
        # One context that fills one engine step.
        text = " ".join(self.messages.take(self.step_tokens // 4))
        probe = (await self.client.decide([text[:2000]]))["usage"]
        length = int(2000 * (self.step_tokens - probe["scored_rows"]) / probe["context_tokens"])
        steps = [await self.client.time_ms([text[n : n + length]]) for n in (11, 222, 3333)]
        async with repeating(lambda: self.client.decide(self.tickets.take(2560)), 1):
            await asyncio.sleep(2)
            busy = await measure_p95()
        return {"idle_p95_ms": idle, "engine_step_ms": min(steps), "bulk_p95_ms": busy}

    async def growth(self) -> Figures:
        routers, figures = find_processes("Router"), {}
        idle, sizes = measure_mib(routers), []

        async def sample() -> None:
            sizes.append(measure_mib(routers))
            await asyncio.sleep(0.005)

        for count in (256, 1280, 2560):
            async with repeating(sample, 1):
                figures[f"ms_at_{count}"] = await self.client.time_ms(self.tickets.take(count))
            figures[f"added_router_mib_at_{count}"] = max(sizes) - idle
        return {"idle_router_mib": idle} | figures

    async def flood(self) -> Figures:
        """Contexts a second, 16 to a request. Refused clients try again at once."""

        async def measure(num_clients: int, seconds: float) -> tuple[float, float]:
            counts: Counter[bool] = Counter()

            async def ask() -> None:
                is_answered = await self.client.decide(self.tickets.take(16)) is not None
                counts[is_answered] += 1

            async with repeating(ask, num_clients):
                await asyncio.sleep(seconds / 3)
                counts.clear()
                await asyncio.sleep(seconds)
                rates = 16 * counts[True] / seconds, counts[False] / seconds
            await asyncio.sleep(2)  # for the cancellations
            return rates

        calm = {f"rate_{n}_clients": (await measure(n, 8))[0] for n in (4, 16)}
        flooded, refusals = await measure(512, 18)
        return calm | {"rate_512_clients": flooded, "refusals_a_second": refusals}

    async def streams(self) -> Figures:
        """16 chat streams: alone, and beside a decision job that never lets up."""
        gaps: list[float] = []
        decided: list[int] = []

        async def chat() -> None:
            await self.client.time_gaps_ms(*self.messages.take(1), gaps)

        async def decide() -> None:
            decided.append(len((await self.client.decide(self.tickets.take(16)))["results"]))

        async def measure(num_streams: int, num_deciders: int) -> tuple[float, float]:
            async with repeating(chat, num_streams), repeating(decide, num_deciders):
                await asyncio.sleep(5)
                gaps.clear()
                decided.clear()
                await asyncio.sleep(15)
                return np.quantile(gaps or [0], 0.99), sum(decided) / 15

        (_, alone), (idle, _), (busy, kept) = [
            await measure(*n) for n in [(0, 8), (16, 0), (16, 8)]
        ]
        return {"idle_p99_ms": idle, "busy_p99_ms": busy, "rate_alone": alone, "rate_kept": kept}

    async def soak(self) -> Figures:
        """Lengths spread evenly on a log scale, from 50 tokens to the model's limit."""
        processes = {name: find_processes(name) for name in ("Router", "Target")}
        rng, lengths = random.Random(0), []
        endless = " ".join(self.messages.take(self.cache_tokens // 4))
        longest = (await self.client.decide([endless], truncate="head"))["usage"]["context_tokens"]

        async def ask() -> None:
            # A little past the limit, so that some contexts are cut to exactly the limit.
            num_tokens = math.exp(rng.uniform(math.log(50), math.log(1.2 * longest)))
            context = " ".join(self.messages.take(math.ceil(num_tokens / 14)))
            reply = await self.client.decide([context], truncate="head")
            lengths.append(reply["usage"]["context_tokens"])

        sizes: dict[str, list[float]] = {name: [] for name in processes}
        async with repeating(ask, 4):
            started = time.monotonic()
            while time.monotonic() - started < self.soak_s:
                await asyncio.sleep(self.soak_s / 500)
                for name, members in processes.items():
                    sizes[name].append(measure_mib(members))
        fifths = {
            f"{name.lower()}_median_mib": [
                round(np.median(part)) for part in np.array_split(mib, 5)
            ]
            for name, mib in sizes.items()
        }
        return {"requests": len(lengths), "tokens": [min(lengths), max(lengths)]} | fifths


# Growth comes first, while the router's heap is still small.
NAMES = ["growth", "affinity", "latency", "flood", "streams", "soak"]


async def run(port: int, workloads: dict[str, Workload], names: list[str], **sizes: Any) -> None:
    tickets, messages = workloads["ticket12"], workloads["banking77"]
    async with connect(port) as session:
        client = Client(session, tickets.keys)
        # Long contexts, a shard each: they warm both replicas, and leave few results on the heap.
        await client.decide([" ".join(tickets.take(12)) for _ in range(8)], truncate="head")
        for name in names:
            figures = await getattr(Scenarios(client, tickets, messages, **sizes), name)()
            figures = {k: round(v, 2) if isinstance(v, float) else v for k, v in figures.items()}
            print(json.dumps({"scenario": name} | figures), flush=True)


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    target: Annotated[str, typer.Option(help="More keys of the target's config, as JSON.")] = "{}",
    draft: Annotated[str, typer.Option(help="The draft's config, as JSON.")] = "null",
    scenario: Annotated[
        list[str] | None, typer.Option(help=f"Of {NAMES}. By default, all.")
    ] = None,
    cache_tokens: Annotated[int, typer.Option(help="For each replica.")] = 32_768,
    step_tokens: Annotated[int, typer.Option(help="The size of one engine step.")] = 8192,
    soak_s: float = 600,
    port: int = 8000,
    prompt_version: PromptVersion = None,
) -> None:
    config = {"model": model, "num_replicas": 2} | json.loads(target)
    config["engine_args"] = config.get("engine_args", {}) | {
        "num_gpu_blocks_override": cache_tokens // _BLOCK_SIZE,
        "max_num_batched_tokens": step_tokens,
    }
    sizes = {"cache_tokens": cache_tokens, "step_tokens": step_tokens, "soak_s": soak_s}
    router = {"max_queued_tokens": _QUEUE_TOKENS}
    with serving({"target": config, "draft": json.loads(draft), "router": router}, port) as wait:
        wait()
        asyncio.run(run(port, load_workloads(data, prompt_version), scenario or NAMES, **sizes))


if __name__ == "__main__":
    typer.run(main)
