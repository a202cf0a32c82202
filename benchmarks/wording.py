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

from benchmarks.banking77 import TOPIC_SCHEMA, Message, intent_schema, load_messages
from decision import DecisionRequest, DecisionResponse
from decision.pipeline import decide
from decision.prompt.wording import WORDINGS
from decision.request import Layout
from decision.schema.field import BOOLEAN_TEXTS
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor
from decision.scoring.model import Model
from treepass.frontend.engine import Engine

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
    "booleans-as-enums": replace(
        _RELEASED,
        booleans=BOOLEAN_TEXTS,
        boolean_answer=_RELEASED.answer,
        questions=replace(
            _RELEASED.questions, booleans=BOOLEAN_TEXTS, boolean_answer=_RELEASED.questions.answer
        ),
    ),
}


def mark_intents(response: DecisionResponse, messages: list[Message]) -> dict[str, float]:
    pairs = [
        (r.fields["intent"], m.intent) for r, m in zip(response.results, messages, strict=True)
    ]
    return {
        "accuracy": fmean(answer.value == intent for answer, intent in pairs),
        "log_loss": fmean(-math.log(answer.probabilities[intent]) for answer, intent in pairs),
    }


def mark_topics(response: DecisionResponse, messages: list[Message]) -> dict[str, float]:
    pairs = [
        (answer.value, name in message.topics)
        for result, message in zip(response.results, messages, strict=True)
        for name, answer in result.fields.items()
    ]
    return {
        "messages": len(messages),
        "true_found": fmean(value for value, truth in pairs if truth),
        "false_found": fmean(not value for value, truth in pairs if not truth),
    }


async def measure(executor: LocalExecutor, keys: dict, messages: list[Message]) -> dict[str, float]:
    await decide(DecisionRequest(contexts=["-"], **keys), executor)  # caches the prefix
    response = await decide(DecisionRequest(contexts=[m.text for m in messages], **keys), executor)
    mark = mark_topics if keys["schema"] is TOPIC_SCHEMA else mark_intents
    return mark(response, messages) | {
        "label_mass": fmean(a.label_mass for r in response.results for a in r.fields.values()),
        "tokens": (response.usage.context_tokens + response.usage.scored_rows) / len(messages),
        "ms": response.timings.per_decision_ms,
    }


async def run(
    model: str,
    dtype: str,
    schema: dict,
    messages: list[Message],
    names: list[str],
    layouts: list[Layout],
) -> None:
    engine = await Engine.start(model, {"dtype": dtype})
    try:
        for name, layout in itertools.product(names, layouts):
            compiler = Compiler(engine.tokenizer_spec, {0: CANDIDATES[name]})
            executor = LocalExecutor(Model(model, engine.weights, compiler), engine.scorer)
            figures = await measure(executor, {"schema": schema, "layout": layout}, messages)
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
    booleans: Annotated[
        bool,
        typer.Option(help="Ask five booleans, of the messages for which one is true."),
    ] = False,
) -> None:
    names, layouts = wording or list(CANDIDATES), layout or ["catalogue"]
    messages = load_messages(data)
    schema = TOPIC_SCHEMA if booleans else intent_schema(messages)
    chosen = [m for m in messages[first : first + count] if m.topics or not booleans]
    asyncio.run(run(model, dtype, schema, chosen, names, layouts))


if __name__ == "__main__":
    typer.run(main)
