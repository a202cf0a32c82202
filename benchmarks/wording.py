"""Accuracy on Banking77 of the released prompt wordings, and of the ones they were chosen over."""

import asyncio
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
from decision.dialect import Dialect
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


async def measure(decider: Decider, schema: dict, messages: list[Message]) -> dict[str, float]:
    request = DecisionRequest(contexts=[message.text for message in messages], schema=schema)
    response = await decider.decide(request)
    pairs = [
        (r.fields["intent"], m.intent) for r, m in zip(response.results, messages, strict=True)
    ]
    return {
        "accuracy": fmean(answer.value == intent for answer, intent in pairs),
        "log_loss": fmean(-math.log(answer.probabilities[intent]) for answer, intent in pairs),
        "label_mass": fmean(answer.label_mass for answer, _ in pairs),
        "tokens": (response.usage.context_tokens + response.usage.scored_rows) / len(pairs),
    }


async def run(model: str, dtype: str, data: Path, rows: slice, names: list[str]) -> None:
    messages = load_messages(data)
    engine = await Engine.start(model, {"dtype": dtype})
    try:
        for name in names:
            compiler = Compiler(
                Dialect.of(engine.tokenizer, engine.scorer.max_tokens), {0: CANDIDATES[name]}
            )
            decider = Decider(model, engine.scorer, compiler)
            figures = await measure(decider, intent_schema(messages), messages[rows])
            print(
                json.dumps({"wording": name} | {k: round(v, 3) for k, v in figures.items()}),
                flush=True,
            )
    finally:
        engine.shutdown()


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    dtype: str = "bfloat16",
    first: Annotated[int, typer.Option(help="The first of the shuffled messages to use.")] = 0,
    count: int = 200,
    wording: Annotated[list[str] | None, typer.Option(help="All, if left out.")] = None,
) -> None:
    asyncio.run(run(model, dtype, data, slice(first, first + count), wording or list(CANDIDATES)))


if __name__ == "__main__":
    typer.run(main)
