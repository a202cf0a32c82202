"""What calibration and the cascade gain, against a running server.

Each row is scored once. A profile adds no model work, so it is applied here, by the server's code.
NLU++ is by Casanueva et al. 2022 (PolyAI, CC BY 4.0), as JSON Lines of `text` and `intents`.
"""

import asyncio
import json
import pickle
import random
import time
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from benchmarks.accuracy import show
from benchmarks.banking77 import intent_schema, load_messages
from decision import DecisionRequest
from decision.answers.fields import answer_fields
from decision.calibration.correction import Corrector
from decision.calibration.guarantee import Guarantee
from decision.calibration.profile import Profile, Setup, Stage
from decision.response import Role
from treeserve import AsyncClient
from treeserve.calibration.calibrator import Calibrator, Scored
from treeserve.calibration.figures import evaluate
from treeserve.calibration.labels import Labels
from treeserve.calibration.marks import Marks
from treeserve.calibration.study import Study
from treeserve.connection import DEFAULT_URL, Connection
from treeserve.files.source import Source

PROMPT_VERSION = 1
HELD_OUT, COVERAGE, MAX_ERROR, CONFIDENCE = 0.4, 0.9, 0.05, 0.95
# The prompt's wording was chosen on these.
_NUM_SPENT_MESSAGES = 500

app = typer.Typer(help=__doc__, add_completion=False)
Folder = Annotated[Path, typer.Option(help="Keeps the scores. Empty it for another model.")]


class Sample:
    """Labelled rows, and their scores."""

    def __init__(self, schema: dict[str, Any], rows: list[dict], path: Path, url: str) -> None:
        path.parent.mkdir(exist_ok=True)
        self._path = path.with_name(f"{path.name}-{len(rows)}.jsonl")
        self._path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.schema, self.texts = schema, [row["text"] for row in rows]
        source = Source.open(self._path, None, "utf-8")
        self._study = Study(
            {"schema": schema, "on_error": "item", "prompt_version": PROMPT_VERSION},
            source,
            Connection(url),
        )
        self.fields, self.labels = self._study.fields, self._study.labels

    async def score(self, role: Role = "target") -> tuple[Scored, Setup]:
        if not (kept := self._path.with_suffix(f".{role}.pickle")).exists():
            kept.write_bytes(pickle.dumps((await self._study.score(role), self._study.setup)))
        return pickle.loads(kept.read_bytes())

    async def calibrate(self, num_rows: int, *, is_labelled: bool) -> Calibrator:
        scored, _ = await self.score()
        first = Scored(scored.weights, {n: scored.rows[n] for n in range(num_rows)})
        labels = self.labels if is_labelled else [Labels({}, False)] * num_rows
        return Calibrator(self.fields, first, labels, HELD_OUT)

    async def measure(self, stage: Stage | None) -> dict[str, Any]:
        scored, setup = await self.score()
        correct = Corrector(stage.corrections if stage else {}).correct
        answers = [answer_fields(self.fields, correct(row), {}) for row in scored.rows.values()]
        if stage and stage.holdout.decision.are_right:
            request = DecisionRequest(
                contexts=self.texts[:1],
                schema=self.schema,
                calibration=Profile(setup=setup, data_digest="", target=stage),
                coverage=COVERAGE,
                max_error=MAX_ERROR,
            )
            answers = map(Guarantee(request, self.fields, stage.holdout).annotate, answers)
        marks = Marks(self.fields)
        for n, own in zip(scored.rows, answers, strict=True):
            marks.add(own, self.labels[n])
        [figures] = evaluate(marks, MAX_ERROR, CONFIDENCE).fields.values()
        plots = {"reliability", "risk_coverage", "confusions", "accuracy_interval", "automatable"}
        return figures.model_dump(exclude=plots, exclude_none=True)


async def compare_profiles(fitting: Sample, scoring: Sample) -> None:
    show(profile="none", **await scoring.measure(None))
    num_rows = len(fitting.texts)
    few = [(300, True)] if num_rows > 300 else []
    for size, is_labelled in [(num_rows, False), *few, (num_rows, True)]:
        stage = (await fitting.calibrate(size, is_labelled=is_labelled)).stage
        show(
            profile=f"{size} {'labelled' if is_labelled else 'unlabelled'}",
            methods=sorted({correction.method for correction in stage.corrections.values()}),
            **await scoring.measure(stage),
        )


def sample_banking77(data: Path, fit: int, score: int, folder: Path, url: str) -> list[Sample]:
    messages = load_messages(data)
    rows = [message._asdict() for message in messages[_NUM_SPENT_MESSAGES:]]
    parts = {"banking77-fit": rows[:fit], "banking77-score": rows[fit:][::-1][:score]}
    return [Sample(intent_schema(messages), own, folder / name, url) for name, own in parts.items()]


@app.command()
def banking77(
    data: Path,
    fit: int = 1000,
    score: int = 500,
    folder: Folder = Path("scores"),
    url: str = DEFAULT_URL,
) -> None:
    """One of 77 intents, with no profile and with profiles from unlabelled and labelled rows."""
    asyncio.run(compare_profiles(*sample_banking77(data, fit, score, folder, url)))


@app.command()
def nlupp(
    data: Path,
    fit: int = 300,
    score: int = 200,
    folder: Folder = Path("scores"),
    url: str = DEFAULT_URL,
) -> None:
    """The same for a multi-label field."""
    rows = [json.loads(line) for line in data.read_text("utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    choices = sorted({intent for row in rows for intent in row["intents"]})
    description = "What the bank's customer says or asks about."
    schema = {
        "intents": {"type": "enum", "multi": True, "choices": choices, "description": description}
    }
    fitting = Sample(schema, rows[:fit], folder / "nlupp-fit", url)
    scoring = Sample(schema, rows[fit:][::-1][:score], folder / "nlupp-score", url)
    asyncio.run(compare_profiles(fitting, scoring))


@app.command()
def cascade(
    data: Path,
    fit: int = 1000,
    score: int = 200,
    agreement: float = 0.9,
    folder: Folder = Path("scores"),
    url: str = DEFAULT_URL,
) -> None:
    """Banking77 by the target alone and with the draft model first, both timed on the server."""
    asyncio.run(time_cascade(*sample_banking77(data, fit, score, folder, url), agreement, url))


async def time_cascade(fitting: Sample, scoring: Sample, agreement: float, url: str) -> None:
    calibrator = await fitting.calibrate(len(fitting.texts), is_labelled=True)
    draft, setup = await fitting.score("draft")
    stage, _ = calibrator.calibrate_cascade(draft, agreement, CONFIDENCE)
    profile = Profile(setup=setup, data_digest="", target=calibrator.stage, cascade=stage)
    answers, seconds = {}, {}
    async with AsyncClient(url) as client:
        # The second run may find some of the first one's contexts cached: that favours the target.
        for is_cascade in (True, False):
            keys = {"calibration": profile, "cascade": is_cascade}
            await client.decide(scoring.schema, ["-"], **keys)  # caches the prefix
            started = time.perf_counter()
            answers[is_cascade] = await client.decide(scoring.schema, scoring.texts, **keys)
            seconds[is_cascade] = time.perf_counter() - started
    show(
        wanted=agreement,
        agreement=fmean(a.value == b.value for a, b in zip(*answers.values(), strict=True)),
        escalated=fmean(answer.model != draft.weights.model for answer in answers[True]),
        target_seconds=seconds[False],
        cascade_seconds=seconds[True],
        speed_up=seconds[False] / seconds[True],
    )


if __name__ == "__main__":
    app()
