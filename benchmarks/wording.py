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
from decision.limits import Limits
from decision.wording import Wording
from treepass.engine import Engine

_JSON = Wording(
    catalogue="{instructions}Read the text and answer with a JSON object. Its fields and"
    " their allowed values:\n{fields}",
    field='"{name}"{description}: {values}',
    separator=", ",
    question="{context}",
    answer='{{"{name}": {value}{end}',
)
_ASKED = 'Text: "{context}"\n\nWhich allowed values match this text best?'
_PLAIN = replace(
    _JSON,
    catalogue="{instructions}Classify the user's text. For each field, choose the allowed value"
    " that matches the text best.\n\n{fields}",
    field="Field {name}{description}. Allowed values: {values}",
    question=_ASKED,
)
CANDIDATES = {
    "json": _JSON,
    "json-asked": replace(_JSON, question=_ASKED + " Answer in JSON."),
    "json-asked-lines": replace(_JSON, question=_ASKED + " Answer in JSON.", separator=",\n"),
    "label": replace(_PLAIN, answer="{name}: {value}\n"),
    "sentence": replace(_PLAIN, answer="The {name} that matches this text best is {value}."),
    "sentence-short": replace(
        _PLAIN, question='Text: "{context}"', answer="The {name} is {value}."
    ),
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
            compiler = Compiler(engine.tokenizer, engine.scorer.max_tokens, {0: CANDIDATES[name]})
            decider = Decider(model, engine.scorer, compiler, Limits())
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
