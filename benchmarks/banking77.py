"""Banking77 (Casanueva et al. 2020, PolyAI, CC BY 4.0), from a CSV of `text,category`."""

import csv
import random
from pathlib import Path
from typing import Any, NamedTuple


class Message(NamedTuple):
    text: str
    intent: str


def load_messages(path: Path, seed: int = 0) -> list[Message]:
    """Shuffled, as the file is sorted by intent."""
    with path.open(newline="", encoding="utf-8") as file:
        messages = [Message(row["text"], row["category"]) for row in csv.DictReader(file)]
    random.Random(seed).shuffle(messages)
    return messages


def intent_schema(messages: list[Message]) -> dict[str, Any]:
    intents = sorted({message.intent for message in messages}, key=str.lower)
    description = "What the bank's customer is asking about."
    return {"intent": {"type": "enum", "choices": intents, "description": description}}
