"""Measures spans, a row's own choices, evidence, long documents, shortlists and reranking.

The folder holds articles.jsonl, pairs.jsonl, weather-train.jsonl and weather-test.jsonl.
"""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import typer
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.banking77 import intent_schema, load_messages
from decision.pipeline import decide
from decision.scoring.executor import LocalExecutor
from decision.scoring.pointing.passages import Passage, find_sentences
from deployments.formats.rerank import answer_rerank
from tokentree.tasks import map_concurrently
from treepass.frontend.engine import Engine
from treeserve.local import DEFAULT_EMBEDDER
from treeserve.local.default_model import DEFAULT_MODEL
from treeserve.local.models import LocalEmbedder
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse, Result

Figures = dict[str, float]
_SLOTS = {
    "city": "The name of a city or town.",
    "country": "The name of a country.",
    "state": "The name or abbreviation of a US state.",
    "time": "When the forecast is for.",
}
_WEATHER = {n: {"type": "span", "nullable": True, "description": d} for n, d in _SLOTS.items()}
_ANSWER = {
    "type": "span",
    "source": "passage",
    "description": "The shortest answer to the question.",
}
_BETTER = "Which output follows the instruction better."
_CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_NUM_IN_FLIGHT, _NUM_TIMED_ALONE, _NUM_VALUES = 32, 8, 5000


class ArticleQuestion(NamedTuple):
    text: str
    answer: str
    start: int
    paragraph: str
    article: dict[str, Any]


@dataclass(frozen=True)
class PointingBench:
    executor: LocalExecutor
    folder: Path
    banking77: Path | None
    split: str
    num_rows: int

    async def slots(self) -> Figures:
        rows = self._load(f"weather-{self.split}")[: self.num_rows]
        texts = [row["text"] for row in rows]

        def mark(decisions: Sequence[dict[str, Any]]) -> float:
            pairs = zip(rows, decisions, strict=True)
            return fmean(row[name] == own.get(name) for row, own in pairs for name in _SLOTS)

        ours, ours_s = await _time(self._decide(_WEATHER, texts[_NUM_TIMED_ALONE:]))
        theirs, theirs_s = await _time(self._generate(_WEATHER, texts[_NUM_TIMED_ALONE:]))
        figures = {"batch_speed_up": theirs_s / ours_s}
        ours_s = theirs_s = 0
        for text in reversed(texts[:_NUM_TIMED_ALONE]):
            own, seconds = await _time(self._decide(_WEATHER, [text]))
            ours, ours_s = own + ours, ours_s + seconds
            own, seconds = await _time(self._generate(_WEATHER, [text]))
            theirs, theirs_s = own + theirs, theirs_s + seconds
        figures |= {"alone_speed_up": theirs_s / ours_s}
        return figures | {"exact": mark([own.decision for own in ours]), "json": mark(theirs)}

    async def answers(self) -> Figures:
        """Also the sentence that each answer's evidence puts first."""
        questions, schema = self._questions, {"answer": _ANSWER}
        contexts = [{"passage": q.paragraph, "question": q.text} for q in questions]
        ours = [own.fields["answer"] for own in await self._decide(schema, contexts, evidence=1)]
        theirs = await self._generate(schema, contexts)
        firsts = [own.evidence[0] for own in ours]
        return {
            "exact": fmean(q.answer == own.value for q, own in zip(questions, ours, strict=True)),
            "json": fmean(
                q.answer == o.get("answer") for q, o in zip(questions, theirs, strict=True)
            ),
            "evidence": fmean(
                e.start <= q.start < e.end for q, e in zip(questions, firsts, strict=True)
            ),
            "evidence_by_embedder": fmean([await self._is_nearest(q) for q in questions]),
        }

    async def options(self) -> Figures:
        """The others are answers to the article's other questions."""
        rng, rows = random.Random(0), []
        for q in self._questions:
            answers = {o["answer"] for p in q.article["paragraphs"] for o in p["questions"]}
            options = rng.sample([q.answer, *rng.sample(sorted(answers - {q.answer}), 3)], 4)
            rows.append((q, {"passage": q.paragraph, "question": q.text}, options))
        spec = {"description": "The answer to the question."}

        async def ask_alone(row: tuple[ArticleQuestion, dict[str, str], list[str]]) -> Result:
            return (await self._decide({"answer": spec | {"choices": row[2]}}, [row[1]]))[0]

        contexts = [context | {"options": options} for _, context, options in rows]
        ours, ours_s = await _time(
            self._decide({"answer": spec | {"choices_from": "options"}}, contexts)
        )
        theirs, theirs_s = await _time(map_concurrently(ask_alone, rows, _NUM_IN_FLIGHT))

        def mark(results: list[Result]) -> float:
            return fmean(
                q.answer == r.decision["answer"] for (q, *_), r in zip(rows, results, strict=True)
            )

        return {"accuracy": mark(ours), "own_schema": mark(theirs), "speed_up": theirs_s / ours_s}

    async def pairs(self) -> Figures:
        rows = self._take_half(self._load("pairs"))[: self.num_rows]
        schema = {"better": {"choices_from": "outputs", "description": _BETTER}}
        contexts = [
            {"instruction": r["instruction"], "outputs": [r["first"], r["second"]]} for r in rows
        ]
        truths = [int(row["better"]) - 1 for row in rows]
        chosen = [own.fields["better"].index for own in await self._decide(schema, contexts)]
        figures = {"accuracy": fmean(np.equal(chosen, truths))}
        for name, keys in {"as_given": ("first", "second"), "swapped": ("second", "first")}.items():
            records = [
                {"instruction": r["instruction"], "A": r[keys[0]], "B": r[keys[1]]} for r in rows
            ]
            results = await self._decide(
                {"better": {"choices": ["A", "B"], "description": _BETTER}}, records
            )
            seconds = [keys["AB".index(own.decision["better"])] == "second" for own in results]
            figures[name] = fmean(np.equal(seconds, truths))
        return figures

    async def documents(self) -> Figures:
        """Each field asks about one paragraph. The document has all but half of those."""
        by_article = {q.article["title"]: q for q in reversed(self._questions)}
        questions = [*by_article.values()]
        about = 'Whether the text answers the question "{}"'
        schema = {
            f"q{n}": {"type": "boolean", "description": about.format(q.text)}
            for n, q in enumerate(questions)
        }
        absent = [q.paragraph for q in questions[1::2]]
        paragraphs = [p["text"] for own in self._load("articles") for p in own["paragraphs"]]
        document = "\n\n".join(own for own in paragraphs if own not in absent)
        [whole], seconds = await _time(self._decide(schema, [document], chunk_tokens=2048))
        # In place of an absent paragraph stands another of its article.
        others = [
            next(p["text"] for p in q.article["paragraphs"] if p["text"] != q.paragraph)
            for q in questions
        ]
        texts = [others[n] if n % 2 else q.paragraph for n, q in enumerate(questions)]
        alone = [
            (await self._decide({"answered": spec}, [text]))[0].decision["answered"]
            for spec, text in zip(schema.values(), texts, strict=True)
        ]
        return {
            "questions": len(questions),
            "accuracy": fmean(whole.decision[f"q{n}"] != n % 2 for n in range(len(questions))),
            "alone": fmean(own != n % 2 for n, own in enumerate(alone)),
            "tokens_read": whole.usage.context_tokens,
            "seconds": seconds,
        }

    async def taxonomy(self) -> Figures:
        """Banking77's intents, among names that join two words of the articles."""
        assert self.banking77
        messages = load_messages(self.banking77)
        rows = self._take_half(random.Random(0).sample(messages, 2000))[: self.num_rows]
        [(name, spec)] = (small := intent_schema(messages)).items()
        texts = (p["text"] for own in self._load("articles") for p in own["paragraphs"])
        words = sorted({w for text in texts for w in text.split() if w.isalpha() and w.islower()})
        rng = random.Random(0)
        pairs = ("_".join(rng.sample(words, 2)) for _ in itertools.count())
        values = dict.fromkeys(spec["choices"])
        while len(values) < _NUM_VALUES:
            values[next(pairs)] = None
        figures = {}
        for title, schema in {
            "among_77": small,
            "among_5000": {name: spec | {"choices": [*values]}},
        }.items():
            await self._decide(schema, ["Hello"])
            results, figures[f"{title}_s"] = await _time(
                self._decide(schema, [m.text for m in rows])
            )
            figures[title] = fmean(
                m.intent == r.decision[name] for m, r in zip(rows, results, strict=True)
            )
        return figures

    async def rerank(self) -> Figures:
        """How often a question's own paragraph comes first among its article's five."""
        from sentence_transformers import CrossEncoder

        cross, firsts = CrossEncoder(_CROSS_ENCODER, device="cpu"), []
        for q in self._questions:
            texts = [p["text"] for p in q.article["paragraphs"]]
            reply = await answer_rerank({"query": q.text, "documents": texts}, self._send)
            vectors = (await self._embedder.embed([q.text, *texts])).vectors
            scores = cross.predict([(q.text, text) for text in texts])
            best = (
                reply["results"][0]["index"],
                (vectors[1:] @ vectors[0]).argmax(),
                scores.argmax(),
            )
            firsts.append([texts[index] == q.paragraph for index in best])
        return dict(zip(["first", "embedder", "cross_encoder"], np.mean(firsts, 0), strict=True))

    @cached_property
    def _questions(self) -> list[ArticleQuestion]:
        """A sample, with those of one paragraph together."""
        questions = [
            ArticleQuestion(q["question"], q["answer"], q["start"], paragraph["text"], article)
            for article in self._take_half(self._load("articles"))
            for paragraph in article["paragraphs"]
            for q in paragraph["questions"]
        ]
        chosen = random.Random(0).sample(range(len(questions)), min(self.num_rows, len(questions)))
        return [questions[index] for index in sorted(chosen)]

    @cached_property
    def _embedder(self) -> LocalEmbedder:
        return LocalEmbedder(DEFAULT_EMBEDDER, None)

    def _load(self, name: str) -> list[Any]:
        return [*map(json.loads, (self.folder / f"{name}.jsonl").read_text("utf-8").splitlines())]

    def _take_half(self, rows: list[Any]) -> list[Any]:
        return rows[len(rows) // 2 :] if self.split == "test" else rows[: len(rows) // 2]

    async def _send(self, request: DecisionRequest) -> DecisionResponse:
        return await decide(request, self.executor, embedder=self._embedder)

    async def _decide(self, schema: dict[str, Any], contexts: list[Any], **keys: Any) -> list[Any]:
        return (await self._send(DecisionRequest(schema=schema, contexts=contexts, **keys))).results

    async def _generate(self, schema: dict[str, Any], contexts: list[Any]) -> list[dict[str, Any]]:
        """The model writes JSON under a grammar, after the same prompt."""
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
        return await map_concurrently(write, tokenized, _NUM_IN_FLIGHT)

    async def _is_nearest(self, question: ArticleQuestion) -> bool:
        sentences = list(find_sentences(Passage(None, question.paragraph)))
        vectors = (
            await self._embedder.embed([question.text, *(s.text for s in sentences)])
        ).vectors
        nearest = sentences[(vectors[1:] @ vectors[0]).argmax()]
        return nearest.start <= question.start < nearest.end


NAMES = ["slots", "answers", "options", "pairs", "documents", "taxonomy", "rerank"]


async def _time(work: Awaitable[Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return await work, time.perf_counter() - started


async def run(engine_start: Awaitable[Engine], names: list[str], **settings: Any) -> None:
    engine = await engine_start
    executor = engine.as_executor("")
    executor = replace(executor, model=replace(executor.model, max_shards_in_flight=_NUM_IN_FLIGHT))
    try:
        for name in names:
            figures = await getattr(PointingBench(executor, **settings), name)()
            print(
                json.dumps({"scenario": name} | {k: round(v, 3) for k, v in figures.items()}),
                flush=True,
            )
    finally:
        engine.shutdown()


def main(
    folder: Path,
    banking77: Annotated[Path | None, typer.Option(help="Its train.csv, for taxonomy.")] = None,
    scenario: Annotated[
        list[str] | None, typer.Option(help=f"Of {NAMES}. By default, all.")
    ] = None,
    split: Literal["train", "test"] = "train",
    rows: Annotated[int, typer.Option(help="Of each scenario.")] = 100,
    model: str = DEFAULT_MODEL,
    engine_args: Annotated[str, typer.Option(help="A JSON object.")] = "{}",
) -> None:
    compact = {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}
    engine_start = Engine.start(model, compact | json.loads(engine_args))
    settings = {"folder": folder, "banking77": banking77, "split": split, "num_rows": rows}
    asyncio.run(run(engine_start, scenario or NAMES, **settings))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
