"""Times generation with and without drafts. The target runs here, and requests a real draft replica
through a Serve handle, as a target replica does."""

import asyncio
import json
import random
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import cycle, islice, starmap
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

import ray
import typer
from ray import serve
from ray.serve.handle import DeploymentHandle
from treepass.relay import DraftSource, Relay

from benchmarks.workloads import make_file_edit
from deployments.app import bind_draft
from deployments.cluster.resources import Reservation
from deployments.config import AppConfig
from deployments.replicas.draft_pool import DraftPool
from speculative import Draft, DraftRequest, SpeculationOptions
from speculative.generation import Generation
from treepass.config import EngineFeatures
from treepass.frontend.engine import Engine
from treepass.frontend.openai_api import Generator
from treepass.frontend.usage import StepUsage
from treeserve.cluster import start_local_ray

_DEPTH, _PATHS = 4, 8
_FIXED = {"max_depth": _DEPTH, "adaptive": False}


@dataclass(frozen=True)
class Method:
    options: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    is_useless: bool = False
    is_edit: bool = False

    @property
    def is_adaptive(self) -> bool:
        return self.options.get("adaptive", True) and self.keys.get("speculation", True)


METHODS = {
    "plain": Method(keys={"speculation": False}),
    "ours": Method(),
    "ours-tree": Method({"paths": _PATHS // 2}),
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

    async def draft_all(self, requests: list[DraftRequest]) -> dict[str, Draft]:
        drafts = await self.source(requests)
        if self.acceptance == 1:
            return drafts
        drafts = deepcopy(drafts)  # Ray's arrays are read-only
        for draft in drafts.values():
            draft.tree.tokens[[random.random() >= self.acceptance for _ in draft.tree.tokens]] ^= 1
        return drafts


class Bench:
    def __init__(self, engine: Engine, prompts: list[str], keys: dict[str, Any]) -> None:
        self._prompts, self._keys = prompts, keys
        self._steps: list[StepUsage] = []
        self._generator = Generator(engine, "target", self._steps.append)

    async def compare(self, relays: dict[str, str | None], streams: int) -> None:
        """The methods take turns on each batch of prompts, so that a machine's drift hits all."""
        for name, address in relays.items():
            # An adaptive depth starts by trying each one, which a server does once in its life.
            warm_up = _ask("Tell a long story.") | {"ignore_eos": True}
            warm_up["max_tokens"] = 64 if METHODS[name].is_adaptive else 8
            await self._run(name, address, [warm_up] * streams)
        steps: dict[str, list[StepUsage]] = {name: [] for name in relays}
        prompts = cycle(self._prompts)
        for number in range(max(2, len(self._prompts) // streams)):
            batch = [_ask(prompt) for prompt in islice(prompts, streams)]
            for name, address in relays.items():
                if not METHODS[name].is_edit:
                    steps[name] += await self._run(name, address, batch)
                elif number == 0:
                    steps[name] += await self._run(name, address, [_ask_for_edit()] * streams)
        for name in relays:
            print(
                json.dumps({"method": name, "streams": streams} | _sum_up(steps[name])), flush=True
            )

    async def _run(
        self, name: str, relay_address: str | None, bodies: list[dict]
    ) -> list[StepUsage]:
        """All steps but each text's first, which is the target's prefill."""
        method = METHODS[name]
        options = SpeculationOptions(**method.options)

        async def chat(seed: int, body: dict[str, Any]) -> None:
            # With a salt of its own, no text is in a cache from another method's turn.
            keys = self._keys | method.keys | body | {"seed": seed, "cache_salt": uuid4().hex}
            generation = Generation.from_data(keys, is_chat=True)
            async for _ in self._generator.generate(generation, options, relay_address):
                pass

        self._steps.clear()
        await asyncio.gather(*starmap(chat, enumerate(bodies)))
        return [step for step in self._steps if not step.is_first]


def _ask(prompt: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}]}


def _ask_for_edit() -> dict[str, Any]:
    prompt, file = make_file_edit()
    return _ask(prompt) | {"max_tokens": 1024, "prediction": {"type": "content", "content": file}}


def _sum_up(steps: list[StepUsage]) -> dict[str, float]:
    num_tokens = sum(step.num_tokens for step in steps)
    figures = {
        "tokens": num_tokens,
        "ms_a_token": 1000 * sum(step.wait_s for step in steps) / num_tokens,
        "tokens_a_round": num_tokens / len(steps),
        "drafted_a_round": sum(step.num_drafted for step in steps) / len(steps),
    }
    return {key: round(value, 2) for key, value in figures.items()}


@contextmanager
def serving_drafts(config: AppConfig) -> Iterator[DeploymentHandle]:
    start_local_ray(log_to_driver=False)
    try:
        serve.start(proxy_location="Disabled")
        application = bind_draft(Reservation.choose_all(config)["draft"], config)
        yield serve.run(application, route_prefix=None)
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class Run:
    config: AppConfig
    prompts: list[str]
    keys: dict[str, Any]
    streams: list[int]
    acceptance: float

    async def ours(self, names: list[str], draft: DeploymentHandle) -> None:
        draft._init(_run_router_in_separate_loop=False)  # as in a replica
        target, pool = self.config.target, DraftPool(draft)
        features = EngineFeatures(SpeculationOptions(paths=_PATHS))
        engine = await Engine.start(target.model, target.engine_args, features=features)
        try:
            bench = Bench(engine, self.prompts, self.keys)
            with ExitStack() as stack:
                # The target learns a drafter's worth by its relay, so each method has one.
                relays = {}
                for name in names:
                    acceptance = 0 if METHODS[name].is_useless else self.acceptance
                    relay = Relay(Spoiler(pool.draft_all, acceptance).draft_all)
                    relays[name] = stack.enter_context(closing(relay)).address
                for count in self.streams:
                    await bench.compare(relays, count)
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
                await bench.compare({"built-in": None}, count)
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
    max_tokens: int = 128,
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
        with serving_drafts(config) as drafter:
            asyncio.run(run.ours(ours, drafter))
    if "built-in" in names:
        asyncio.run(run.built_in())


if __name__ == "__main__":
    typer.run(main)
