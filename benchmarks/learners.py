"""The methods of `benchmarks.accuracy` that learn from a task's training rows."""

import random
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from benchmarks.baseline import answer_with_embedder
from benchmarks.marking import mark
from benchmarks.profiles import Profiler
from benchmarks.tasks import Row, Task
from treeserve import Client

LEARNERS = [
    "embedder",  # logistic regression on the embedder
    "calibrated-model",  # a profile without the embedder
    "calibrated",
    "guaranteed",  # asked for an error of 0.05 and a coverage of 0.9
    "cascade",  # timed beside the target
    "suggested",  # from the rows that `suggest` chose
    "suggested-in-rounds",  # the same in three rounds
]


@dataclass(frozen=True)
class Learner:
    client: Client
    num_draws: int
    agreement: float

    def measure(
        self, task: Task, method: str, pool: list[Row], num_labels: int, rows: list[Row]
    ) -> dict[str, Any] | None:
        """The mean over draws of the labelled rows. None if the method does not apply."""
        draws = []
        # Even with all the rows, their order decides which are held out.
        is_random = 0 < num_labels < len(pool) or method == "guaranteed"
        for seed in range(self.num_draws if is_random else 1):
            drawn = random.Random(seed).sample(pool, len(pool))
            if not (figures := self._measure(task, method, drawn, num_labels, rows)):
                return None
            draws.append(figures)
        means = {k: fmean(d[k] for d in draws) for k in draws[0] if all(k in d for d in draws)}
        return means | ({"spread": stdev(d["score"] for d in draws)} if draws[1:] else {})

    def _measure(
        self, task: Task, method: str, pool: list[Row], num_labels: int, rows: list[Row]
    ) -> dict[str, Any] | None:
        labelled, texts = pool[:num_labels], [row.text for row in rows]
        if method == "embedder":
            answers = answer_with_embedder(self.client, task, labelled, texts)
            return answers and mark(task, rows, answers)
        if not num_labels and method.startswith(("guaranteed", "suggested")):
            return None
        profiler = Profiler(task, self.client)
        if method.startswith("suggested"):
            labelled = profiler.suggest(pool, num_labels, 1 if method == "suggested" else 3)
        profile = profiler.calibrate(
            labelled or pool,
            is_labelled=bool(labelled),
            embedder=method != "calibrated-model",
            agreement=self.agreement if method == "cascade" else None,
        )
        if method == "guaranteed":
            answers = profiler.answer(rows, profile, max_error=0.05, coverage=0.9)
            return mark(task, rows, answers)
        full = profiler.answer(rows, profile)
        if method != "cascade":
            return mark(task, rows, full)
        answers = profiler.answer(rows, profile, cascade=True)
        agree = [a["values"] == b["values"] for a, b in zip(answers, full, strict=True)]
        figures = {"full_score": mark(task, rows, full)["score"], "agreement": fmean(agree)}
        return mark(task, rows, answers) | figures | profiler.time_cascade(texts, profile)
