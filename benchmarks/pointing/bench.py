"""The data, and the two ways to answer, that every scenario uses."""

import json
import random
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from decision.pipeline import decide
from decision.scoring.executor import LocalExecutor
from tokentree.tasks import map_concurrently
from treeserve.local import DEFAULT_EMBEDDER
from treeserve.local.models import LocalEmbedder
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse

Figures = dict[str, float]


class ArticleQuestion(NamedTuple):
    text: str
    answer: str
    start: int
    paragraph: str
    article: dict[str, Any]


@dataclass(frozen=True)
class Bench:
    executor: LocalExecutor
    folder: Path
    banking77: Path | None
    split: str
    num_rows: int

    @cached_property
    def questions(self) -> list[ArticleQuestion]:
        """A sample, with those of one paragraph together."""
        questions = [
            ArticleQuestion(q["question"], q["answer"], q["start"], paragraph["text"], article)
            for article in self.take_half(self.load("articles"))
            for paragraph in article["paragraphs"]
            for q in paragraph["questions"]
        ]
        chosen = random.Random(0).sample(range(len(questions)), min(self.num_rows, len(questions)))
        return [questions[index] for index in sorted(chosen)]

    @cached_property
    def embedder(self) -> LocalEmbedder:
        return LocalEmbedder(DEFAULT_EMBEDDER, None)

    def load(self, name: str) -> list[Any]:
        return [*map(json.loads, (self.folder / f"{name}.jsonl").read_text("utf-8").splitlines())]

    def take_half(self, rows: list[Any]) -> list[Any]:
        return rows[len(rows) // 2 :] if self.split == "test" else rows[: len(rows) // 2]

    async def send(self, request: DecisionRequest) -> DecisionResponse:
        return await decide(request, self.executor, embedder=self.embedder)

    async def decide(self, schema: dict[str, Any], contexts: list[Any], **keys: Any) -> list[Any]:
        return (await self.send(DecisionRequest(schema=schema, contexts=contexts, **keys))).results

    async def generate(self, schema: dict[str, Any], contexts: list[Any]) -> list[dict[str, Any]]:
        """The model writes JSON under a grammar, after the catalogue and the text alone."""
        compiler = self.executor.model.compiler
        plan = compiler.compile(DecisionRequest(schema=schema, contexts=contexts))
        kinds = {
            f.name: {"type": ["string", "null"] if f.allows_null else "string"} for f in plan.fields
        }
        grammar = {"type": "object", "properties": kinds, "required": [*kinds]}
        structure = StructuredOutputsParams(json=grammar | {"additionalProperties": False})

        async def write(context: Any) -> dict[str, Any]:
            params = SamplingParams(temperature=0, max_tokens=96, structured_outputs=structure)
            prompt = [*plan.prompt.prefix, *context.tokens, plan.prompt.paths[0][0]]
            [output] = (await self.executor.scorer.inputs.run(prompt, params)).outputs
            return json.loads(output.text) if output.finish_reason == "stop" else {}

        tokenized = plan.prompt.encode_contexts(contexts, plan.max_prompt_tokens, None)
        return await map_concurrently(write, tokenized, self.executor.model.max_shards_in_flight)


def list_paragraphs(articles: Sequence[dict[str, Any]]) -> list[str]:
    return [paragraph["text"] for article in articles for paragraph in article["paragraphs"]]


async def time_work(work: Awaitable[Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return await work, time.perf_counter() - started
