"""Long documents: how right their answers are, and how time and memory grow."""

import random
import resource
from statistics import fmean
from typing import Any

from benchmarks.pointing.bench import ArticleQuestion, Bench, Figures, list_paragraphs, time_work
from tokentree.tasks import map_concurrently

_CHUNK_TOKENS = 2048
_LENGTHS = 125_000, 250_000, 500_000, 1_000_000
_NUM_DOCUMENTS_IN_FLIGHT = 8


async def documents(bench: Bench) -> Figures:
    """Each question is asked of all the other articles, with its own paragraph and without.

    Alone, it is asked of that paragraph, and of one from another article.
    """
    figures = {}
    for kind in ("boolean", "span"):
        for place in ("alone", "document"):
            marks = await _mark_questions(bench, kind, place)
            figures[f"{kind}_{place}_present"] = fmean(present for present, _ in marks)
            figures[f"{kind}_{place}_absent"] = fmean(absent for _, absent in marks)
    return figures


async def lengths(bench: Bench) -> Figures:
    """One clause among shuffled paragraphs. The memory is that of the process that cuts them."""
    rng, paragraphs = random.Random(0), list_paragraphs(bench.load("articles"))
    sizes = map(len, bench.executor.model.compiler.encoder.encode_all(paragraphs))
    tokens_per_paragraph = fmean(sizes)
    clause = "Either party may terminate this agreement with 90 days' written notice."
    schema = {"notice": _ask("span", "How much notice does it take to terminate the agreement?")}
    figures = {}
    for length in _LENGTHS:
        drawn = rng.choices(paragraphs, k=round(length / tokens_per_paragraph))
        drawn.insert(rng.randrange(len(drawn)), clause)
        work = bench.decide(schema, ["\n\n".join(drawn)], chunk_tokens=_CHUNK_TOKENS)
        [result], figures[f"{length}_s"] = await time_work(work)
        figures[f"{length}_found"] = "90 days" in (result.decision["notice"] or "")
        figures[f"{length}_peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return figures


async def _mark_questions(bench: Bench, kind: str, place: str) -> list[tuple[bool, bool]]:
    """For each: whether it is answered rightly with its paragraph, and without."""
    articles = bench.load("articles")

    async def mark(question: ArticleQuestion) -> tuple[bool, bool]:
        rng = random.Random(question.paragraph)
        others = list_paragraphs([own for own in articles if own != question.article])
        texts = [question.paragraph, rng.choice(others)]
        if place == "document":
            cut = rng.randrange(len(others))
            mixed = [*others[:cut], question.paragraph, *others[cut:]]
            texts = ["\n\n".join(mixed), "\n\n".join(others)]
        schema = {"answer": _ask(kind, question.text)}
        results = await bench.decide(schema, texts, chunk_tokens=_CHUNK_TOKENS)
        present, absent = (own.decision["answer"] for own in results)
        return present == (question.answer if kind == "span" else True), not absent

    return await map_concurrently(mark, bench.questions, _NUM_DOCUMENTS_IN_FLIGHT)


def _ask(kind: str, question: str) -> dict[str, Any]:
    if kind == "span":
        return {"type": "span", "nullable": True, "description": question}
    return {"type": "boolean", "description": f'Whether the text answers the question "{question}"'}
