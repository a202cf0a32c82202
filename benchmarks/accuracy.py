"""How right the answers are on labelled tasks, beside JSON by grammar and an embedder.

Choose on the training rows, and report on the test rows. Answers are kept on disk as they come, so
a run can be stopped and taken up again.
"""

import asyncio
import hashlib
import json
import os
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

import typer

from benchmarks.learners import LEARNERS, Learner
from benchmarks.marking import Answer, answer_majority, count_changes, mark
from benchmarks.tasks import Row, Task, load_tasks
from decision.pipeline import decide
from deployments.page.grammar import write_grammar
from speculative.generation import Generation
from speculative.options import SpeculationOptions
from treeserve import LocalClient
from treeserve.local import DEFAULT_EMBEDDER
from treeserve.local.default_model import DEFAULT_MODEL
from treeserve.local.target import LocalTarget
from treeserve_client.wire.request import DecisionRequest

NUM_EXAMPLES = 16
_CHUNK_ROWS = 25
_MAX_JSON_TOKENS = 256
# Or a model may write whitespace until it is cut off. vLLM takes this only for a whole engine.
_COMPACT_JSON = {"backend": "xgrammar", "disable_any_whitespace": True}


class Method(NamedTuple):
    options: dict[str, Any] = {}  # noqa: RUF012
    has_examples: bool = False
    is_dependent: bool = False
    reverses: str | None = None
    """The method that it repeats with the options reversed."""


METHODS = {
    "majority": Method(),
    "json": Method(),
    "v1": Method({"prompt_version": 1}),
    "v2": Method({"prompt_version": 2}),
    "default": Method(),
    "v1-reversed": Method({"prompt_version": 1}, reverses="v1"),
    "reversed": Method(reverses="default"),
    "demonstrations": Method({"demonstrations": True}),
    "whole": Method({"scoring": "whole"}),
    "question": Method({"layout": "question"}),
    "examples": Method(has_examples=True),
    "dependent": Method(is_dependent=True),
    "reasoning": Method({"reasoning_tokens": 48}),
}


class Answerer:
    """One engine, which starts when an answer is not on disk."""

    def __init__(self, target: LocalTarget, engine_args: dict[str, Any], folder: Path) -> None:
        self._model, self._engine_args, self._folder = target.name, engine_args, folder
        self.target = target
        self._generator = None

    async def answer(
        self, keys: dict[str, Any], texts: list[str], *, is_json: bool
    ) -> list[Answer]:
        setup = json.dumps([self._model, self._engine_args, keys, is_json])
        path = self._folder / f"{hashlib.sha256(setup.encode()).hexdigest()[:16]}.jsonl"
        kept = dict(map(json.loads, path.open(encoding="utf-8"))) if path.exists() else {}
        run = self._generate if is_json else self._decide
        if missing := [text for text in texts if text not in kept]:
            await self._start()
            await run(keys, [missing[0][::-1]])  # caches the prefix
        for first in range(0, len(missing), _CHUNK_ROWS):
            chunk, started = missing[first : first + _CHUNK_ROWS], time.perf_counter()
            answers = await run(keys, chunk)
            ms = 1000 * (time.perf_counter() - started) / len(chunk)
            kept |= {text: own | {"ms": ms} for text, own in zip(chunk, answers, strict=True)}
            with path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps([text, kept[text]]) + "\n" for text in chunk)
        return [kept[text] for text in texts]

    async def _start(self) -> None:
        await self.target.get_model()
        from treepass.frontend.openai_api import Generator

        self._folder.mkdir(exist_ok=True)
        self._generator = self._generator or Generator(self.target.engine, self._model)

    async def _decide(self, keys: dict[str, Any], texts: list[str]) -> list[Answer]:
        request = DecisionRequest.from_data(keys | {"contexts": texts})
        return [
            {
                "values": {name: field.value for name, field in result.fields.items()},
                "expected": {name: field.expected_value for name, field in result.fields.items()},
                "tokens": sum(result.usage.model_dump().values()),
            }
            for result in (await decide(request, self.target)).results
        ]

    async def _generate(self, keys: dict[str, Any], texts: list[str]) -> list[Answer]:
        """As the page's race does: the schema in the system message, and greedy tokens."""
        grammar = write_grammar(DecisionRequest.from_data(keys | {"contexts": texts}))
        system = f"Describe the user's text in JSON, by this schema: {json.dumps(keys['schema'])}"

        async def write(text: str) -> Answer:
            body = {
                "messages": [
                    {"role": "system", "content": system},
                    {"role": "user", "content": text},
                ],
                "structured_outputs": {"json": grammar},
                "chat_template_kwargs": {"enable_thinking": False},
                "temperature": 0,
                "max_completion_tokens": _MAX_JSON_TOKENS,
            }
            chunks = self._generator.generate(Generation(True, body), SpeculationOptions(), None)
            [response] = [json.loads(chunk) async for chunk in chunks]
            return {"values": json.loads(response["choices"][0]["message"]["content"])}

        return await asyncio.gather(*map(write, texts))


async def answer(
    answerer: Answerer, task: Task, name: str, texts: list[str]
) -> list[Answer] | None:
    """None if the method does not apply to the task."""
    method = METHODS[name]
    if name == "majority":
        return [answer_majority(task)] * len(texts)
    asked = task.with_dependence() if method.is_dependent else task
    if not (asked := task.with_options_reversed() if method.reverses else asked):
        return None
    keys = {"schema": asked.schema, **method.options}
    if method.has_examples:
        shown = task.train[:NUM_EXAMPLES]
        keys["examples"] = [{"context": row.text, "decision": row.truth} for row in shown]
    return await answerer.answer(keys, texts, is_json=name == "json")


async def measure(
    answerer: Answerer, reference: Answerer | None, task: Task, name: str, rows: list[Row]
) -> dict | None:
    texts = [row.text for row in rows]
    if not (answers := await answer(answerer, task, name, texts)):
        return None
    figures = mark(task, rows, answers)
    if original := METHODS[name].reverses:
        before = await answer(answerer, task, original, texts)
        listed = [field for field in task.fields if "choices" in task.schema[field.name]]
        figures["changed"] = count_changes(listed, before, answers)
    elif reference:
        before = await answer(reference, task, name, texts)
        figures["changed"] = count_changes(task.fields, before, answers)
    return figures


def divide(task: Task, name: str, split: str) -> tuple[list[Row], list[Row]]:
    """The rows to learn from, and those to mark."""
    if split == "test":
        return task.train, task.test
    cut = len(task.train) * 3 // 4 if name in LEARNERS else NUM_EXAMPLES
    return task.train[:cut], task.train[cut:]


def run(
    answerer: Answerer,
    reference: Answerer | None,
    learner: Learner,
    tasks: list[Task],
    runs: list[tuple[str, int | None]],
    split: str,
    num_rows: int | None,
) -> None:
    """Each run is a method, and its number of labels."""
    scores = defaultdict(list)
    for (name, num_labels), task in product(runs, tasks):
        pool, rows = divide(task, name, split)
        if name in LEARNERS:
            count = len(pool) if num_labels is None else min(num_labels, len(pool))
            figures = learner.measure(task, name, pool, count, rows[:num_rows])
            figures = figures and {"labels": count} | figures
        else:
            figures = learner.client.call(measure, answerer, reference, task, name, rows[:num_rows])
        if figures:
            show(method=name, task=task.name, **figures)
            scores[name, num_labels].append(figures)
    for (name, _), own in scores.items():
        keys = [key for key in ("labels", "score", "changed") if key in own[0]]
        show(method=name, tasks=len(own), **{key: fmean(f[key] for f in own) for key in keys})


def show(**figures: object) -> None:
    rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps(rounded), flush=True)


def main(
    tasks: Annotated[
        list[Path], typer.Argument(exists=True, help="Folders of tasks, or Banking77's train.csv.")
    ],
    method: Annotated[list[str] | None, typer.Option(help=", ".join([*METHODS, *LEARNERS]))] = None,
    split: Literal["train", "test"] = "train",
    rows: Annotated[int | None, typer.Option(help="Only the first rows of each task.")] = None,
    train_rows: Annotated[int | None, typer.Option(help="Only the first training rows.")] = None,
    labels: Annotated[
        list[int] | None, typer.Option(help="To learn from. With 0, all rows without their labels.")
    ] = None,
    draws: Annotated[int, typer.Option(help="Of the labelled rows, to average over.")] = 5,
    agreement: Annotated[float, typer.Option(help="Of the cascade.")] = 0.95,
    model: str = DEFAULT_MODEL,
    embedder: str = DEFAULT_EMBEDDER,
    engine_args: Annotated[str, typer.Option(help="vLLM's, as JSON.")] = "{}",
    against: Annotated[
        str | None, typer.Option(help="Other engine arguments, to count the answers that change.")
    ] = None,
    folder: Annotated[Path, typer.Option(help="Keeps the answers.")] = Path("scores"),
) -> None:
    methods = method or ["majority", "json", "v1", "default", "embedder", "calibrated"]
    if unknown := set(methods) - {*METHODS, *LEARNERS}:
        raise typer.BadParameter(f"{min(unknown)} is no method")
    loaded = [t for p in tasks for t in (load_tasks(p) if p.is_dir() else [Task.load_banking77(p)])]
    loaded = [replace(task, train=task.train[:train_rows]) for task in loaded]
    runs = [(m, n) for m in methods for n in (labels if labels and m in LEARNERS else [None])]
    os.environ["TREESERVE_CACHE_DIR"] = str(folder / "cache")
    args = {"structured_outputs_config": _COMPACT_JSON} | json.loads(engine_args)
    with LocalClient(model, engine_args=args, embedder=embedder) as client, ExitStack() as stack:
        answerer, reference = Answerer(client.backend.target, args, folder), None
        if against:
            other = stack.enter_context(closing(LocalTarget(model, json.loads(against))))
            reference = Answerer(other, json.loads(against), folder)
        run(answerer, reference, Learner(client, draws, agreement), loaded, runs, split, rows)


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
