"""Spans beside the same model writing JSON, and evidence beside the embedder."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from benchmarks.pointing.bench import ArticleQuestion, Bench, Figures, time_work
from decision.scoring.pointing.passages import Passage, find_sentences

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
_NUM_TIMED_ALONE = 8


async def slots(bench: Bench) -> Figures:
    rows = bench.load(f"weather-{bench.split}")[: bench.num_rows]
    texts = [row["text"] for row in rows]

    async def point(texts: list[str]) -> list[dict[str, Any]]:
        # In a cache of its own, or the JSON would find these contexts there.
        results = await bench.decide(_WEATHER, texts, prompt_cache_key="spans")
        return [own.decision for own in results]

    async def write(texts: list[str]) -> list[dict[str, Any]]:
        return await bench.generate(_WEATHER, texts)

    figures = {}
    for name, answer in {"spans": point, "json": write}.items():
        await answer([text[::-1] for text in texts[:_NUM_TIMED_ALONE]])
        alone = [await time_work(answer([text])) for text in texts[:_NUM_TIMED_ALONE]]
        batch, figures[f"{name}_batch_s"] = await time_work(answer(texts[_NUM_TIMED_ALONE:]))
        figures[f"{name}_alone_s"] = median(seconds for _, seconds in alone)
        figures[name] = _mark_slots(rows, [own for [own], _ in alone] + batch)
    return figures


def _mark_slots(rows: Sequence[dict[str, Any]], decisions: Sequence[dict[str, Any]]) -> float:
    pairs = zip(rows, decisions, strict=True)
    return fmean(row[name] == own.get(name) for row, own in pairs for name in _SLOTS)


async def answers(bench: Bench) -> Figures:
    """Also the sentence that each answer's evidence puts first."""
    questions, schema = bench.questions, {"answer": _ANSWER}
    contexts = [{"passage": q.paragraph, "question": q.text} for q in questions]
    ours = [own.fields["answer"] for own in await bench.decide(schema, contexts, evidence=1)]
    theirs = await bench.generate(schema, contexts)
    firsts = [own.evidence[0] for own in ours]
    return {
        "exact": fmean(q.answer == own.value for q, own in zip(questions, ours, strict=True)),
        "json": fmean(q.answer == o.get("answer") for q, o in zip(questions, theirs, strict=True)),
        "evidence": fmean(
            e.start <= q.start < e.end for q, e in zip(questions, firsts, strict=True)
        ),
        "evidence_by_embedder": fmean([await _is_nearest(bench, q) for q in questions]),
    }


async def _is_nearest(bench: Bench, question: ArticleQuestion) -> bool:
    sentences = list(find_sentences(Passage(None, question.paragraph)))
    vectors = (await bench.embedder.embed([question.text, *(s.text for s in sentences)])).vectors
    nearest = sentences[(vectors[1:] @ vectors[0]).argmax()]
    return nearest.start <= question.start < nearest.end
