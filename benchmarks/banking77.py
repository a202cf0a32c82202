"""Banking77 (Casanueva et al. 2020, PolyAI, CC BY 4.0), from a CSV of `text,category`."""

import csv
import random
import re
from pathlib import Path
from typing import Any, NamedTuple

# Booleans whose truth follows from the intent's name: a pattern for it, and a question.
_TOPICS = {
    "wants_refund": ("refund", "Does the customer ask about getting money back?"),
    "about_transfer": ("transfer", "Is this about a bank transfer?"),
    "identity_check": ("identity", "Is this about verifying who they are?"),
    "pin_trouble": ("pin_|_pin|passcode", "Do they have trouble with a PIN or passcode?"),
    "currency": ("exchange|fiat", "Is this about exchanging currencies?"),
}
TOPIC_SCHEMA = {name: {"type": "boolean", "question": text} for name, (_, text) in _TOPICS.items()}


class Message(NamedTuple):
    text: str
    intent: str

    @property
    def topics(self) -> set[str]:
        intent = self.intent.lower()
        return {name for name, (pattern, _) in _TOPICS.items() if re.search(pattern, intent)}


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
