"""Schemas, and endless contexts for them that are all new to the prefix cache."""

import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.banking77 import intent_schema, load_messages
from treeserve_client.wire.request import DecisionRequest

SMALL_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TICKET12 = Path(__file__).parents[1] / "examples/ticket12.schema.json"
PromptVersion = Annotated[int | None, typer.Option(help="By default, the newest.")]


@dataclass(frozen=True)
class Workload:
    schema: dict[str, Any]
    contexts: Iterator[str]
    prompt_version: int | None
    instructions: str | None = None

    def take(self, count: int) -> list[str]:
        return list(itertools.islice(self.contexts, count))

    @property
    def keys(self) -> dict[str, Any]:
        """A request, without its contexts."""
        keys = {"schema": self.schema, "prompt_version": self.prompt_version}
        return keys | ({"instructions": self.instructions} if self.instructions else {})

    def request(self, count: int) -> DecisionRequest:
        return DecisionRequest(**self.keys, contexts=self.take(count))


def load_workloads(banking77: Path, prompt_version: int | None) -> dict[str, Workload]:
    messages = load_messages(banking77)
    texts = [message.text for message in messages]
    rng = random.Random(0)
    # Each ticket opens with a message of its own, so that no two share a first cache block.
    tickets = (" ".join([first, *rng.sample(texts, 7)]) for first in itertools.cycle(texts))
    examples = "\n".join(f"{m.text} -> {m.intent}" for m in random.Random(1).sample(messages, 520))
    intents = intent_schema(messages)
    return {
        "ticket12": Workload(json.loads(_TICKET12.read_text()), tickets, prompt_version),
        "banking77": Workload(intents, itertools.cycle(texts), prompt_version),
        "banking77-examples": Workload(intents, itertools.cycle(texts), prompt_version, examples),
    }


def as_questions(schema: dict[str, Any]) -> dict[str, Any]:
    """The same fields for `/v1/systemone`."""

    def convert(spec: dict[str, Any]) -> dict[str, Any]:
        if spec["type"] == "boolean":
            return {"type": "noul"}
        values = spec.get("choices") or range(spec["minimum"], spec["maximum"] + 1)
        return {"type": "choice", "criteria": dict.fromkeys(map(str, values))}

    return {name: convert(s) | {"instructions": s["description"]} for name, s in schema.items()}


def read_prompts(path: Path) -> list[str]:
    return [json.loads(line)["prompt"] for line in path.read_text("utf-8").splitlines()]


def make_file_edit() -> tuple[str, str]:
    """A prompt that asks for one change to a file of 100 lines, and the file."""
    parts = ["cache", "queue", "mail", "log", "search", "upload", "backup", "proxy", "auth", "chat"]
    keys = ["size", "limit", "timeout", "retries", "port", "level", "delay", "workers", "age", "id"]
    rng = random.Random(0)
    lines = [f"{part}_{key} = {rng.randrange(100)}" for part in parts for key in keys]
    file = "```\n" + "\n".join(lines) + "\n```"
    return f"{file}\n\nSet search_port to 9200. Reply with the whole file, and nothing else.", file
