"""A row's own choices, shortlists and reranking."""

import itertools
import random
from statistics import fmean

import numpy as np

from benchmarks.banking77 import intent_schema, load_messages
from benchmarks.pointing.bench import ArticleQuestion, Bench, Figures, list_paragraphs, time_work
from deployments.formats.rerank import answer_rerank
from tokentree.tasks import map_concurrently
from treeserve_client.wire.response import Result

_BETTER = "Which output follows the instruction better."
_CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_NUM_VALUES = 5000


async def options(bench: Bench) -> Figures:
    """The others are answers to the article's other questions."""
    rng, rows = random.Random(0), []
    for q in bench.questions:
        answers = {o["answer"] for p in q.article["paragraphs"] for o in p["questions"]}
        options = rng.sample([q.answer, *rng.sample(sorted(answers - {q.answer}), 3)], 4)
        rows.append((q, {"passage": q.paragraph, "question": q.text}, options))
    spec = {"description": "The answer to the question."}

    async def ask_alone(row: tuple[ArticleQuestion, dict[str, str], list[str]]) -> Result:
        return (await bench.decide({"answer": spec | {"choices": row[2]}}, [row[1]]))[0]

    schema = {"answer": spec | {"choices_from": "options"}}
    contexts = [context | {"options": options} for _, context, options in rows]
    await bench.decide(schema, contexts[:1])
    ours, ours_s = await time_work(bench.decide(schema, contexts))
    theirs, theirs_s = await time_work(
        map_concurrently(ask_alone, rows, bench.executor.model.max_shards_in_flight)
    )

    def mark(results: list[Result]) -> float:
        return fmean(
            q.answer == r.decision["answer"] for (q, *_), r in zip(rows, results, strict=True)
        )

    return {"accuracy": mark(ours), "own_schema": mark(theirs), "speed_up": theirs_s / ours_s}


async def pairs(bench: Bench) -> Figures:
    rows = bench.take_half(bench.load("pairs"))[: bench.num_rows]
    schema = {"better": {"choices_from": "outputs", "description": _BETTER}}
    contexts = [
        {"instruction": r["instruction"], "outputs": [r["first"], r["second"]]} for r in rows
    ]
    truths = [int(row["better"]) - 1 for row in rows]
    chosen = [own.fields["better"].index for own in await bench.decide(schema, contexts)]
    figures = {"accuracy": fmean(np.equal(chosen, truths))}
    for name, keys in {"as_given": ("first", "second"), "swapped": ("second", "first")}.items():
        records = [
            {"instruction": r["instruction"], "A": r[keys[0]], "B": r[keys[1]]} for r in rows
        ]
        results = await bench.decide(
            {"better": {"choices": ["A", "B"], "description": _BETTER}}, records
        )
        seconds = [keys["AB".index(own.decision["better"])] == "second" for own in results]
        figures[name] = fmean(np.equal(seconds, truths))
    return figures


async def taxonomy(bench: Bench) -> Figures:
    """Banking77's intents, among names that join two words of the articles."""
    assert bench.banking77
    messages = load_messages(bench.banking77)
    rows = bench.take_half(random.Random(0).sample(messages, 2000))[: bench.num_rows]
    [(name, spec)] = (small := intent_schema(messages)).items()
    texts = list_paragraphs(bench.load("articles"))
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
        await bench.decide(schema, ["Hello"])
        results, figures[f"{title}_s"] = await time_work(
            bench.decide(schema, [m.text for m in rows])
        )
        figures[title] = fmean(
            m.intent == r.decision[name] for m, r in zip(rows, results, strict=True)
        )
    names = (await bench.embedder.embed([value.replace("_", " ") for value in values])).vectors
    vectors = (await bench.embedder.embed([m.text for m in rows])).vectors
    nearest = np.array([*values])[(vectors @ names.T).argmax(1)]
    figures["embedder_among_5000"] = fmean(nearest == [m.intent for m in rows])
    return figures


async def rerank(bench: Bench) -> Figures:
    """How often a question's own paragraph comes first among its article's five."""
    from sentence_transformers import CrossEncoder

    cross, firsts = CrossEncoder(_CROSS_ENCODER, device="cpu"), []
    for q in bench.questions:
        texts = list_paragraphs([q.article])
        reply = await answer_rerank({"query": q.text, "documents": texts}, bench.send)
        vectors = (await bench.embedder.embed([q.text, *texts])).vectors
        scores = cross.predict([(q.text, text) for text in texts])
        best = (
            reply["results"][0]["index"],
            (vectors[1:] @ vectors[0]).argmax(),
            scores.argmax(),
        )
        firsts.append([texts[index] == q.paragraph for index in best])
    return dict(zip(["first", "embedder", "cross_encoder"], np.mean(firsts, 0), strict=True))
