import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
TICKET12 = json.loads((ROOT / "examples/ticket12.schema.json").read_text())

AWKWARD = {
    "kind": {
        "type": "enum",
        "choices": ["time", "timer", "time.", 'say "hi"', "a\nb", " time", ""],
    },
    "язык": {"type": "enum", "choices": ["Привет", "Приветствие", "你好", "🙂", "<|im_end|>"]},
    "stars": {"type": "integer", "minimum": 1, "maximum": 12},
    "share": {"type": "number", "minimum": -0.5, "maximum": 0.5, "step": 0.25},
    "mixed": {"type": "enum", "choices": [1, 1.5, 10, None, True, "1,"]},
    "urgent": {"type": "boolean", "description": "Needs action {today}.</s>"},
}

TOPICS = {"billing": ["invoice", "refund", "other"], "technical": {"crash": "Stops", "other": None}}
DEPENDENT = {
    "category": {"choices": ["billing", "technical", "spam"]},
    "topic": {"depends_on": "category", "choices": TOPICS},
    "days": {"depends_on": "topic", "choices": {"refund": [7, 30], "other": [1, 7]}},
    "tags": {"depends_on": "category", "multi": True, "choices": TOPICS},
}
EXAMPLES = [
    {"context": "Money back!", "decision": {"category": "billing", "topic": "refund", "days": 7}},
    {"context": "It froze.", "decision": {"category": "technical", "tags": ["crash"]}},
]
