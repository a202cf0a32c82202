"""Accuracy and cost on Banking77 of each layout and wording, with the ones passed over."""

import asyncio
import itertools
import json
import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.banking77 import Message, intent_schema, load_messages
from decision import DecisionRequest
from decision.compiler import Compiler
from decision.decider import Decider
from decision.model import Model
from decision.request import Layout
from decision.wording import WORDINGS
from treepass.engine import Engine

_RELEASED = WORDINGS[1]
_JSON = replace(
    _RELEASED,
    catalogue="{instructions}Read the text and answer with a JSON object. Its fields and"
    " their allowed values:\n{fields}",
    field='"{name}"{description}: {values}',
    question=_RELEASED.question + " Answer in JSON.",
    answer='{{"{name}": {value}}}',
)
_SHORT = replace(_RELEASED, answer="The {name} is {value}{end}")
CANDIDATES = {
    "1": _RELEASED,
    "long-answer": replace(
        _RELEASED, answer="The {name} that matches this text best is {value}{end}"
    ),
    "short-answer": _SHORT,
    "short-answer-no-question": replace(_SHORT, question='Text: "{context}"'),
    "label": replace(_RELEASED, answer="{name}: {value}\n"),
    "json": _JSON,
    "json-no-question": replace(_JSON, question="{context}"),
    "json-value-a-line": replace(_JSON, separator=",\n"),
}


async def measure(decider: Decider, keys: dict, messages: list[Message]) -> dict[str, float]:
    await decider.decide(DecisionRequest(contexts=["-"], **keys))  # caches the prefix
    response = await decider.decide(DecisionRequest(contexts=[m.text for m in messages], **keys))
    pairs = [
        (r.fields["intent"], m.intent) for r, m in zip(response.results, messages, strict=True)
    ]
    return {
        "accuracy": fmean(answer.value == intent for answer, intent in pairs),
        "log_loss": fmean(-math.log(answer.probabilities[intent]) for answer, intent in pairs),
        "label_mass": fmean(answer.label_mass for answer, _ in pairs),
        "tokens": (response.usage.context_tokens + response.usage.scored_rows) / len(pairs),
        "ms": response.timings.per_decision_ms,
    }


async def run(
    model: str, dtype: str, data: Path, rows: slice, names: list[str], layouts: list[Layout]
) -> None:
    messages = load_messages(data)
    engine = await Engine.start(model, {"dtype": dtype})
    try:
        for name, layout in itertools.product(names, layouts):
            compiler = Compiler(engine.dialect, {0: CANDIDATES[name]})
            decider = Decider(Model(model, engine.weights, compiler), engine.scorer)
            keys = {"schema": intent_schema(messages), "layout": layout}
            figures = await measure(decider, keys, messages[rows])
            rounded = {key: round(value, 3) for key, value in figures.items()}
            print(json.dumps({"wording": name, "layout": layout} | rounded), flush=True)
    finally:
        engine.shutdown()


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    dtype: str = "bfloat16",
    first: Annotated[int, typer.Option(help="The first of the shuffled messages to use.")] = 0,
    count: int = 200,
    wording: Annotated[list[str] | None, typer.Option(help="All, if left out.")] = None,
    layout: Annotated[list[str] | None, typer.Option(help="By default, catalogue.")] = None,
) -> None:
    names, layouts = wording or list(CANDIDATES), layout or ["catalogue"]
    asyncio.run(run(model, dtype, data, slice(first, first + count), names, layouts))


if __name__ == "__main__":
    typer.run(main)
