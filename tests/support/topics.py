"""A task that an embedder of words can learn: most texts hold a word of their topic."""

import random

SCHEMA = {"team": {"choices": ["billing", "technical", "shipping", "legal"]}}
WORDS = {
    "billing": ["refund", "invoice", "charged"],
    "technical": ["crash", "login", "update"],
    "shipping": ["parcel", "courier", "delivery"],
}
FILLERS = ["please", "my", "today", "help", "again", "why"]


def draw_rows(count, seed=0, vague=0.0):
    """Texts with their labels. The share `vague` says nothing of its topic. None is legal."""
    rng = random.Random(seed)

    def draw(number):
        team = rng.choice(list(WORDS))
        telling = [] if rng.random() < vague else rng.sample(WORDS[team], 2)
        return " ".join([*telling, *rng.sample(FILLERS, 2), f"#{seed}-{number}"]), team

    return [draw(number) for number in range(count)]


def write_rows(path, rows):
    path.write_text("text,team\n" + "".join(f"{text},{team}\n" for text, team in rows))
