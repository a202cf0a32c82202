"""Times generation with and without drafts. Each model is an engine in a process of its own, and
they talk over their real sockets. Serve carries no drafts, so it is left out."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle, islice, starmap
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal
from uuid import uuid4

import typer

from benchmarks.drafters import RealDrafter
from benchmarks.hit_rates import HitRates
from benchmarks.stand_in import StandIn
from benchmarks.workloads import SMALL_DRAFT, SMALL_TARGET, make_file_edit, read_prompts
from deployments.config import AppConfig
from speculative.generation import Generation
from speculative.options import SpeculationOptions
from treepass.config.build import EngineFeatures
from treepass.frontend.engine import Engine
from treepass.frontend.openai_api import Generator
from treepass.frontend.usage import StepUsage
from treeserve.environment import keep_local

_DEPTH, _PATHS = 4, 8
_FIXED = {"max_depth": _DEPTH, "adaptive": False}
_NO_DRAFTS = {"speculation": False}
# The pacer starts by trying each depth, which a server does once in its life.
_WARM_UP_TOKENS = 128


@dataclass(frozen=True)
class Method:
    drafter: Literal["in turn", "ahead", "stand-in"] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    is_useless: bool = False
    is_edit: bool = False


METHODS = {
    "plain": Method(keys=_NO_DRAFTS),
    "ours": Method("in turn"),
    "ours-tree": Method("in turn", {"paths": _PATHS // 2}),
    "chain": Method("in turn", _FIXED),
    "tree": Method("in turn", _FIXED | {"paths": _PATHS}),
    "sampled-coupled": Method("in turn", _FIXED, {"temperature": 1}),
    "sampled-rejection": Method(
        "in turn", _FIXED | {"verification": "rejection"}, {"temperature": 1}
    ),
    "useless": Method("in turn", is_useless=True),
    "ahead": Method("ahead"),
    "modelled": Method("stand-in"),
    "lookup": Method(),
    "edit-plain": Method(keys=_NO_DRAFTS, is_edit=True),
    "edit-lookup": Method(keys={"prediction": None}, is_edit=True),
    "edit-prediction": Method(is_edit=True),
    "built-in": Method(keys=_NO_DRAFTS),
}
_DEFAULT_METHODS = ["plain", "ours", "useless", "built-in"]


@dataclass(frozen=True)
class Traffic:
    prompts: list[str]
    keys: dict[str, Any]
    streams: list[int]
    acceptance: float
    min_batches: int


class Bench:
    def __init__(self, engine: Engine, traffic: Traffic) -> None:
        self._engine, self._traffic = engine, traffic
        self._steps: list[StepUsage] = []
        self._generator = Generator(engine, "target", self._steps.append)
        self._first_seed = 0
        self.drafters: dict[str | None, RealDrafter | StandIn] = {}

    def count_mean_len(self) -> int:
        """Of a text, halfway through its generation."""
        tokenizer, traffic = self._engine.llm.get_tokenizer(), self._traffic
        chats = [_ask(prompt)["messages"] for prompt in traffic.prompts]
        texts = tokenizer.apply_chat_template(chats, return_dict=False)
        return round(fmean(map(len, texts)) + traffic.keys["max_tokens"] / 2)

    async def compare(self, names: Sequence[str], streams: int) -> None:
        """The methods take turns on each batch of prompts, so that a machine's drift hits all."""
        traffic, prompts = self._traffic, cycle(self._traffic.prompts)
        warm_up = _ask("Tell a long story.") | {"ignore_eos": True, "max_tokens": _WARM_UP_TOKENS}
        await self._take_turns(names, [warm_up] * streams)
        steps: dict[str, list[StepUsage]] = {name: [] for name in names}
        edits = [name for name in names if METHODS[name].is_edit]
        for _ in range(max(traffic.min_batches, len(traffic.prompts) // streams)):
            batch = [_ask(prompt) for prompt in islice(prompts, streams)]
            turns = await self._take_turns([name for name in names if name not in edits], batch)
            for name, own_steps in turns.items():
                steps[name] += own_steps
        steps |= await self._take_turns(edits, [_ask_for_edit()] * streams)
        for name in names:
            figures = {"method": name, "streams": streams} | _sum_up(steps[name])
            print(json.dumps(figures), flush=True)

    async def _take_turns(
        self, names: Sequence[str], bodies: list[dict[str, Any]]
    ) -> dict[str, list[StepUsage]]:
        steps = {}
        # vLLM's synthetic acceptance is drawn from the seed, so each batch needs its own.
        # They start at a multiple of its size, for the stand-in.
        self._first_seed = (self._first_seed // len(bodies) + 2) * len(bodies)
        for name in names:
            method = METHODS[name]
            if drafter := self.drafters.get(method.drafter):
                # The target learns a drafter's worth by its pool, so each method has one.
                while not await self._engine.add_drafter(name, drafter.address):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            if isinstance(drafter, RealDrafter):
                await drafter.spoil(0 if method.is_useless else self._traffic.acceptance)
            self._steps.clear()
            texts = await self._run(name, bodies)
            if name == "plain" and isinstance(stand_in := self.drafters.get("stand-in"), StandIn):
                stand_in.reveal(texts)
            steps[name] = list(self._steps)
        return steps

    async def _run(self, name: str, bodies: list[dict[str, Any]]) -> list[list[int]]:
        """Gives the whole texts."""
        method = METHODS[name]
        options, pool = SpeculationOptions(**method.options), name if method.drafter else None

        async def chat(seed: int, body: dict[str, Any]) -> list[int]:
            # With a salt of its own, no text is in a cache from another method's turn.
            own = {"seed": seed, "cache_salt": uuid4().hex, "return_token_ids": True}
            generation = Generation.from_data(self._traffic.keys | body | method.keys | own, True)
            [reply] = [
                json.loads(r) async for r in self._generator.generate(generation, options, pool)
            ]
            return [*reply["prompt_token_ids"], *reply["choices"][0]["token_ids"]]

        return await asyncio.gather(*starmap(chat, enumerate(bodies, self._first_seed)))


def _ask(prompt: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}]}


def _ask_for_edit() -> dict[str, Any]:
    prompt, file = make_file_edit()
    return _ask(prompt) | {"max_tokens": 1024, "prediction": {"type": "content", "content": file}}


def _sum_up(all_steps: list[StepUsage]) -> dict[str, float]:
    """Each text's first step is the target's prefill, and is counted apart."""
    steps = [step for step in all_steps if not step.is_first]
    num_tokens = sum(step.num_tokens for step in steps)
    figures = {
        "tokens": num_tokens,
        "ms_a_token": 1000 * sum(step.wait_s for step in steps) / num_tokens,
        "first_token_ms": 1000 * fmean(step.wait_s for step in all_steps if step.is_first),
        "tokens_a_round": num_tokens / len(steps),
        "drafted_a_round": sum(step.num_drafted for step in steps) / len(steps),
    }
    return {key: round(value, 2) for key, value in figures.items()}


async def time_ours(
    config: AppConfig, traffic: Traffic, names: list[str], hit_rates: HitRates | None
) -> None:
    target, kinds = config.target, {METHODS[name].drafter for name in names}
    paths = max(METHODS[name].options.get("paths", 1) for name in names)
    features = EngineFeatures(SpeculationOptions(paths=paths))
    with ExitStack() as stack:
        args = target.engine_args | {"worker_extension_cls": "benchmarks.drafters.FlatLogits"}
        engine = await Engine.start(target.model, args, features=features)
        stack.callback(engine.shutdown)
        bench = Bench(engine, traffic)
        if "in turn" in kinds:
            bench.drafters["in turn"] = await RealDrafter.start(config, False, stack)
        if kinds & {"ahead", "stand-in"}:
            bench.drafters["ahead"] = ahead = await RealDrafter.start(config, True, stack)
        if hit_rates and "stand-in" in kinds:
            costs = await ahead.measure_costs(max(traffic.streams), bench.count_mean_len())
            print(json.dumps({"drafter": costs._asdict()}), flush=True)
            if traffic.acceptance < 1:
                hit_rates = hit_rates.at_acceptance(traffic.acceptance)
            bench.drafters["stand-in"] = StandIn.start(costs, hit_rates, stack)
        if traffic.acceptance < 1:
            await engine.llm.collective_rpc("flatten_logits")
            for drafter in bench.drafters.values():
                if isinstance(drafter, RealDrafter):
                    await drafter.flatten_logits()
        for count in traffic.streams:
            await bench.compare(names, count)


async def time_built_in(config: AppConfig, traffic: Traffic, depth: int) -> None:
    assert config.draft
    stock = {"method": "draft_model", "model": config.draft.model, "num_speculative_tokens": depth}
    if traffic.acceptance < 1:
        rates = [traffic.acceptance ** (n + 1) for n in range(depth)]
        stock |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    engine_args = config.target.engine_args | {"speculative_config": stock}
    engine = await Engine.start(config.target.model, engine_args)
    try:
        bench = Bench(engine, traffic)
        for count in traffic.streams:
            await bench.compare(["built-in"], count)
    finally:
        engine.shutdown()


def main(
    data: Annotated[Path, typer.Argument(help='JSON Lines, each with a "prompt".')],
    target: Annotated[str, typer.Option(help="Keys of the target's config, as JSON.")] = "{}",
    draft: Annotated[str, typer.Option(help="Keys of the draft's config, as JSON.")] = "{}",
    method: Annotated[
        list[str] | None, typer.Option(help=f"Of {list(METHODS)}. By default, {_DEFAULT_METHODS}.")
    ] = None,
    streams: Annotated[list[int] | None, typer.Option(help="At once. By default, 1.")] = None,
    every: Annotated[int, typer.Option(help="Take every Nth prompt.")] = 5,
    max_tokens: int = 128,
    min_batches: int = 2,
    acceptance: Annotated[
        float,
        typer.Option(
            help="For dummy weights: make the models agree, and spoil drafts down to this rate."
        ),
    ] = 1.0,
    hit_rates: Annotated[
        Path | None, typer.Option(help="For the method modelled, from benchmarks.hit_rates.")
    ] = None,
    built_in_depth: int = _DEPTH,
) -> None:
    names = sorted(method or _DEFAULT_METHODS, key=list(METHODS).index)
    if "modelled" in names and not (hit_rates and "plain" in names):
        raise typer.BadParameter("the method modelled needs --hit-rates, and the method plain")
    keep_local()
    config = AppConfig.from_args(
        {
            "target": {"model": SMALL_TARGET} | json.loads(target),
            "draft": {"model": SMALL_DRAFT} | json.loads(draft),
        }
    )
    keys = {"max_tokens": max_tokens, "temperature": 0}
    if acceptance < 1:
        keys |= {"temperature": 1, "ignore_eos": True}
    traffic = Traffic(read_prompts(data)[::every], keys, streams or [1], acceptance, min_batches)
    if ours := [name for name in names if name != "built-in"]:
        asyncio.run(
            time_ours(config, traffic, ours, HitRates.load(hit_rates) if hit_rates else None)
        )
    if "built-in" in names:
        asyncio.run(time_built_in(config, traffic, built_in_depth))


if __name__ == "__main__":
    typer.run(main)
