"""Times generation with and without drafts. The target runs here, and asks a real draft replica
through a Serve handle, as a target replica does."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import ray
import typer
from ray import serve

from benchmarks.workloads import make_file_edit
from deployments.app import bind_draft
from deployments.config import AppConfig
from deployments.draft_pool import DraftPool
from deployments.resources import Reservation
from speculative import Ask, Draft, SpeculationOptions
from speculative.generation import Generation
from tokentree.tasks import map_concurrently
from treepass.config import Duties
from treepass.engine import Engine
from treepass.generator import Generator
from treepass.ledger import Yield
from treepass.relay import DraftSource, Relay
from treeserve.cluster import start_local_ray

_DEPTH, _PATHS = 4, 8
_FIXED = {"max_depth": _DEPTH, "adaptive": False}


@dataclass(frozen=True)
class Method:
    options: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    is_useless: bool = False
    is_edit: bool = False


METHODS = {
    "plain": Method(keys={"speculation": False}),
    "ours": Method(),
    "chain": Method(_FIXED),
    "tree": Method(_FIXED | {"paths": _PATHS}),
    "sampled-coupled": Method(_FIXED, {"temperature": 1}),
    "sampled-rejection": Method(_FIXED | {"verification": "rejection"}, {"temperature": 1}),
    "useless": Method(is_useless=True),
    "edit-plain": Method(keys={"speculation": False}, is_edit=True),
    "edit-prediction": Method(is_edit=True),
    "built-in": Method(keys={"speculation": False}),
}


@dataclass
class Spoiler:
    """Lets each token of the real drafts through with the chance `acceptance`."""

    source: DraftSource
    acceptance: float = 1.0

    async def draft_all(self, asks: list[Ask]) -> dict[str, Draft]:
        drafts = await self.source(asks)
        if self.acceptance == 1:
            return drafts
        drafts = deepcopy(drafts)  # Ray's arrays are read-only
        for draft in drafts.values():
            draft.tree.tokens[[random.random() >= self.acceptance for _ in draft.tree.tokens]] ^= 1
        return drafts


class Bench:
    def __init__(self, engine: Engine, prompts: list[str], keys: dict[str, Any]) -> None:
        self._prompts, self._keys = prompts, keys
        self._steps: list[Yield] = []
        self._generator = Generator(engine, "target", self._steps.append)

    async def measure(self, name: str, streams: int, relay_address: str | None = None) -> None:
        method = METHODS[name]
        options = SpeculationOptions(**method.options)

        async def chat(keys: dict[str, Any]) -> None:
            generation = Generation.from_data(self._keys | method.keys | keys, is_chat=True)
            async for _ in self._generator.generate(generation, options, relay_address):
                pass

        def asking(prompt: str) -> dict[str, Any]:
            return {"messages": [{"role": "user", "content": prompt}]}

        # An adaptive depth starts by trying each one, which a server does once in its life.
        is_adaptive = options.adaptive and method.keys.get("speculation", True)
        warm_up = asking("Tell a long story.") | {"max_tokens": 64 if is_adaptive else 8}
        await asyncio.gather(*(chat(warm_up | {"seed": n}) for n in range(streams)))
        prompts = self._prompts * -(-streams // len(self._prompts))
        bodies = [asking(prompt) | {"seed": n} for n, prompt in enumerate(prompts)]
        if method.is_edit:
            prompt, file = make_file_edit()
            prediction = {"type": "content", "content": file}
            bodies = [asking(prompt) | {"max_tokens": 1024, "prediction": prediction}]
        self._steps.clear()
        started = time.perf_counter()
        await map_concurrently(chat, bodies, streams)
        self._report(name, streams, time.perf_counter() - started)

    def _report(self, name: str, streams: int, seconds: float) -> None:
        """Time per token leaves out the wait for the first, which is the target's prefill."""
        steps = [step for step in self._steps if not step.is_first]
        num_tokens = sum(step.num_tokens for step in steps)
        figures = {
            "tokens": num_tokens,
            "ms_a_token": 1000 * sum(step.wait_s for step in steps) / num_tokens,
            "tokens_a_round": num_tokens / len(steps),
            "drafted_a_round": sum(step.num_drafted for step in steps) / len(steps),
            "seconds": seconds,
        }
        rounded = {key: round(value, 2) for key, value in figures.items()}
        print(json.dumps({"method": name, "streams": streams} | rounded), flush=True)


@contextmanager
def serving_drafts(config: AppConfig) -> Iterator[DraftPool]:
    start_local_ray(log_to_driver=False)
    try:
        serve.start(proxy_location="Disabled")
        application = bind_draft(Reservation.choose_all(config)["draft"], config)
        yield DraftPool(serve.run(application, route_prefix=None))
        serve.shutdown()
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class Run:
    config: AppConfig
    prompts: list[str]
    keys: dict[str, Any]
    streams: list[int]
    acceptance: float

    async def ours(self, names: list[str], pool: DraftPool) -> None:
        target, spoiler = self.config.target, Spoiler(pool.draft_all)
        duties = Duties(SpeculationOptions(paths=_PATHS))
        engine = await Engine.start(target.model, target.engine_args, duties=duties)
        try:
            bench = Bench(engine, self.prompts, self.keys)
            with closing(Relay(spoiler.draft_all)) as relay:
                for count in self.streams:
                    for name in names:
                        spoiler.acceptance = 0 if METHODS[name].is_useless else self.acceptance
                        await bench.measure(name, count, relay.address)
        finally:
            engine.shutdown()

    async def built_in(self) -> None:
        target, draft = self.config.target, self.config.draft
        stock = {"method": "draft_model", "model": draft.model, "num_speculative_tokens": _DEPTH}
        if self.acceptance < 1:
            rates = [self.acceptance ** (n + 1) for n in range(_DEPTH)]
            stock |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
        engine = await Engine.start(
            target.model, target.engine_args | {"speculative_config": stock}
        )
        try:
            bench = Bench(engine, self.prompts, self.keys)
            for count in self.streams:
                await bench.measure("built-in", count)
        finally:
            engine.shutdown()


def main(
    data: Annotated[Path, typer.Argument(help='JSON Lines, each with a "prompt".')],
    target: Annotated[str, typer.Option(help="Keys of the target's config, as JSON.")] = "{}",
    draft: Annotated[str, typer.Option(help="Keys of the draft's config, as JSON.")] = "{}",
    method: Annotated[
        list[str] | None, typer.Option(help=f"Of {list(METHODS)}. By default, all.")
    ] = None,
    streams: Annotated[list[int] | None, typer.Option(help="At once. By default, 1.")] = None,
    every: Annotated[int, typer.Option(help="Take every Nth prompt.")] = 5,
    max_tokens: int = 48,
    acceptance: Annotated[
        float,
        typer.Option(
            help="For dummy weights, which agree at temperature 1: spoil drafts down to this rate."
        ),
    ] = 1.0,
) -> None:
    config = AppConfig.from_args(
        {
            "target": {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct"} | json.loads(target),
            "draft": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"} | json.loads(draft),
        }
    )
    prompts = [json.loads(line)["prompt"] for line in data.read_text("utf-8").splitlines()]
    keys = {"max_tokens": max_tokens, "temperature": 0}
    if acceptance < 1:
        keys |= {"temperature": 1, "ignore_eos": True}
    run = Run(config, prompts[::every], keys, streams or [1], acceptance)
    names = method or list(METHODS)
    if ours := [name for name in names if name != "built-in"]:
        with serving_drafts(config) as pool:
            asyncio.run(run.ours(ours, pool))
    if "built-in" in names:
        asyncio.run(run.built_in())


if __name__ == "__main__":
    typer.run(main)
