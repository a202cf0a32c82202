"""Times several ways through one engine, tokenising included, with only the prefix cached."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import typer
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.utils import random_uuid

from benchmarks.workloads import PromptVersion, Workload, load_workloads
from decision.calibration.compatibility import describe_setup
from decision.calibration.correction import pack
from decision.pipeline import decide
from decision.schema.field import list_variables
from decision.schema.parse import read_fields
from decision.scoring.compiler import settle
from decision.scoring.executor import Model
from treepass.frontend.engine import Engine
from treepass.frontend.scorers import BranchScorer
from treeserve.calibration.marks import Marks
from treeserve_client.wire.profile import Correction, Profile, Stage
from treeserve_client.wire.request import DecisionRequest

Method = Callable[[DecisionRequest], Awaitable[Any]]
METHODS = ["context", "floor", "tree", "branch", "json", "states", "early"]


class Bench:
    def __init__(self, engine: Engine, names: list[str]) -> None:
        self.llm = engine.llm
        self._executor = tree = engine.as_executor("")
        self.compiler = tree.model.compiler
        self._profiles: dict[str, Profile] = {}
        methods: dict[str, Method] = {
            "context": self.prefill_context,
            "floor": self.prefill_floor,
            "tree": partial(decide, target=tree),
            "branch": partial(decide, target=replace(tree, scorer=BranchScorer(engine.inputs))),
            "json": self.generate_json,
            "states": partial(self.read_states, 1),
            "early": partial(self.read_states, 2 / 3),
        }
        self.methods = {name: methods[name] for name in names}

    async def prefill_prefix(self, request: DecisionRequest) -> None:
        """With one more token, so that a model that caches only a prompt's end keeps the prefix."""
        prompt = tokens_input([*self.compiler.compile(request).prompt.prefix, 0])
        async for _ in self.llm.generate(prompt, SamplingParams(max_tokens=1), random_uuid()):
            pass

    async def prefill_context(self, request: DecisionRequest) -> None:
        await self._generate(request, [], max_tokens=1)

    async def prefill_floor(self, request: DecisionRequest) -> None:
        """A plain prefill of as many tokens as the tree pass has."""
        tree = self.compiler.compile(request).first_query.tree
        await self._generate(request, tree.tokens.tolist(), max_tokens=1)

    async def generate_json(self, request: DecisionRequest) -> None:
        plan = self.compiler.compile(request)
        properties = {field.name: {"enum": field.values} for field in plan.fields}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        grammar = StructuredOutputsParams(json=schema | {"additionalProperties": False})
        root = [plan.prompt.paths[0][0]]
        outputs = await self._generate(request, root, max_tokens=1024, structured_outputs=grammar)
        assert all(output.outputs[0].finish_reason == "stop" for output in outputs)

    async def read_states(self, depth: float, request: DecisionRequest) -> None:
        """With a profile that needs only the hidden states after this share of the layers."""
        if (key := f"{depth} {request.schema_}") not in self._profiles:
            self._profiles[key] = _make_profile(self._executor.model, settle(request), depth)
        await decide(
            request.model_copy(update={"calibration": self._profiles[key]}), self._executor
        )

    async def _generate(self, request: DecisionRequest, suffix: list[int], **options: Any) -> list:
        plan = self.compiler.compile(request)
        contexts = plan.prompt.encode_contexts(request.contexts, plan.max_prompt_tokens, None)
        params = SamplingParams(
            temperature=0, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **options
        )

        async def run(tokens: list[int]) -> Any:
            outputs = self.llm.generate(tokens_input(tokens), params, random_uuid())
            return [output async for output in outputs][-1]

        return await asyncio.gather(
            *(run(plan.prompt.prefix + c.tokens + suffix) for c in contexts)
        )

    async def time_methods(self, workload: Workload, count: int, runs: int) -> dict[str, float]:
        """Median milliseconds. The methods take turns, after one round that warms them up."""
        times: dict[str, list[float]] = {name: [] for name in self.methods}
        for _ in range(1 + runs):
            tree_request = workload.request(count)
            # Demonstrations would only slow the peer down, with a prefix that it does not need.
            json_request = tree_request.model_copy(update={"demonstrations": False})
            for name, method in self.methods.items():
                request = json_request if name == "json" else tree_request
                assert await self.llm.reset_prefix_cache()
                await self.prefill_prefix(request)
                started = time.perf_counter()
                await method(request)
                times[name].append(1000 * (time.perf_counter() - started))
        return {name: round(median(samples[1:]), 1) for name, samples in times.items()}

    async def compare_scorers(self, workload: Workload, count: int) -> dict[str, float]:
        """How far the two scorers' probabilities lie apart."""
        request = workload.request(count)
        tree, branch = [await self.methods[name](request) for name in ("tree", "branch")]
        differences = [
            abs(probability - other.fields[name].probabilities[key])
            for result, other in zip(tree.results, branch.results, strict=True)
            for name, field in result.fields.items()
            for key, probability in field.probabilities.items()
        ]
        return {"largest_difference": max(differences)}

    async def count_tokens(self, workload: Workload, count: int) -> dict[str, float]:
        request = workload.request(count)
        usage = (await self.methods["tree"](request)).usage
        return {
            "prefix_tokens": len(self.compiler.compile(request).prompt.prefix),
            "context_tokens": usage.context_tokens / count,
            "tree_rows": usage.scored_rows / count,
        }


def _make_profile(model: Model, request: DecisionRequest, depth: float) -> Profile:
    fields, shape = read_fields(request), model.state_shape

    def make_head(size: int) -> Correction:
        weights = pack(np.random.default_rng(0).normal(size=(shape.width, size)) / shape.width)
        layer = round(depth * shape.num_layers)
        return Correction(method="states", scale=0, bias=[0] * size, state=weights, layer=layer)

    heads = {variable.id: make_head(len(variable.texts)) for variable in list_variables(fields)}
    stage = Stage(weights=model.weights, corrections=heads, holdout=Marks(fields).to_holdout())
    return Profile(version=2, setup=describe_setup(request, fields), data_digest="", target=stage)


async def run(
    engine_start: Awaitable[Engine],
    methods: list[str],
    workloads: dict[str, Workload],
    counts: list[int],
    runs: int,
) -> None:
    engine = await engine_start
    try:
        bench = Bench(engine, methods)
        for name, workload in workloads.items():
            for count in counts:
                figures = await bench.time_methods(workload, count, runs) if runs else {}
                figures |= await bench.count_tokens(workload, count)
                if "branch" in methods:
                    figures |= await bench.compare_scorers(workload, count)
                print(json.dumps({"workload": name, "contexts": count} | figures), flush=True)
    finally:
        engine.shutdown()


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    engine_args: Annotated[str, typer.Option(help="A JSON object.")] = "{}",
    workload: Annotated[
        list[str] | None, typer.Option(help="By default, ticket12 and banking77.")
    ] = None,
    beside: Annotated[
        list[str] | None, typer.Option(help=f"Of {METHODS}, beside the tree. By default, all.")
    ] = None,
    contexts: Annotated[list[int] | None, typer.Option(help="Batch sizes. By default, 1.")] = None,
    runs: Annotated[int, typer.Option(help="With 0, only compare the two scorers.")] = 5,
    prompt_version: PromptVersion = None,
) -> None:
    workloads = load_workloads(data, prompt_version)
    # Free whitespace would let a model with dummy weights pad its JSON without end.
    compact = {"backend": "xgrammar", "disable_any_whitespace": True}
    args = {"structured_outputs_config": compact} | json.loads(engine_args)
    chosen = {name: workloads[name] for name in workload or ["ticket12", "banking77"]}
    methods = [name for name in METHODS if name in ["tree", *(beside or METHODS)]]
    asyncio.run(run(Engine.start(model, args, "tree"), methods, chosen, contexts or [1], runs))


if __name__ == "__main__":
    typer.run(main)
