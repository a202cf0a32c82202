"""Runs a file's rows through the models, to evaluate or to calibrate them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from decision.answers.fields import is_sure
from decision.answers.reporter import Reporter
from decision.calibration.compatibility import check_weights, describe_setup
from decision.calibration.correction import make_even_scores
from decision.embedding import cut_for_embedder, explain_need
from decision.scoring.scores import ContextScores
from treeserve.calibration.cache import ScoreCache
from treeserve.calibration.dataset import Dataset
from treeserve.calibration.embedding import NO_IMAGES, embed_rows
from treeserve.calibration.scorer import RowScorer
from treeserve.calibration.scores import Answers, Embedded, Scored
from treeserve.terminal import warn
from treeserve_client.backend import Backend
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.profile import Setup
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import ResultUsage, Role

_NO_USAGE = ResultUsage(context_tokens=0, scored_rows=0)


class Study:
    def __init__(
        self, request: Mapping[str, Any], dataset: Dataset, backend: Backend, cache: ScoreCache
    ) -> None:
        self._request = DecisionRequest.from_data({**request, "contexts": [""]})
        self._dataset, self._backend, self._cache = dataset, backend, cache
        chosen = self._request.inherit_from_profile()
        self._prompt = chosen.model_dump(exclude={"calibration"}, exclude_defaults=True)
        self._scorers: dict[Role, RowScorer] = {}
        self.failed: set[int] = set()
        self.answered_by: dict[int, Role] = {}
        """Filled by `answer`."""

    @property
    def setup(self) -> Setup:
        """Once the target has scored."""
        settled = self._request.model_copy(update=self._scorers["target"].provenance.settled)
        return describe_setup(settled, self._dataset.fields)

    @property
    def model(self) -> str | None:
        """The target's name, or the embedder's if that answered every row."""
        if "target" in self._scorers:
            return self._scorers["target"].provenance.model
        profile = self._request.calibration
        return profile.embedder.weights.model if profile and profile.embedder else None

    async def score(self, role: Role, rows: Iterable[int]) -> Scored:
        scorer = await self.prepare(role)
        scored = await scorer.score(self._dataset, (n for n in rows if n not in self.failed))
        if role == "target":
            for n in sorted(scorer.failures.keys() - self.failed):
                self._leave_out(n, scorer.failures[n].message)
        return scored

    async def prepare(self, role: Role) -> RowScorer:
        if role not in self._scorers:
            scorer = RowScorer(self._prompt, role, self._backend, self._cache)
            await scorer.prepare()
            self._scorers[role] = scorer
        return self._scorers[role]

    async def embed(self, rows: Iterable[int], names: Sequence[str] = ()) -> Embedded:
        if self._dataset.has_images:
            raise InvalidRequestError(NO_IMAGES)
        texts, problems, profile = {}, {}, self._request.calibration
        for n in rows:
            try:
                if isinstance(text := self._dataset.rows[n].text, str):
                    texts[n] = cut_for_embedder(text, self._request.truncate)
            except ContextError as problem:
                problems[n] = f"the text {problem}"
        space = profile.embedder if profile else None
        embedded = await embed_rows(self._backend, texts, names, space)
        # Only now, as the target may read them if there is no embedder.
        for n, cause in problems.items():
            self._leave_out(n, cause)
        return embedded

    async def answer(self, rows: set[int]) -> dict[int, Answers]:
        """As the request would be answered. The profile is applied here, to the cache's scores."""
        request, fields = self._request, self._dataset.fields
        if not (profile := request.calibration):
            scored = await self.score("target", sorted(rows))
            return {n: answer.to_answers(fields) for n, answer in scored.raw.items()}
        for n in sorted(rows):
            if isinstance(text := self._dataset.rows[n].text, DecisionError):
                self._leave_out(n, text.message)
        embedded = None
        try:
            if request.uses_embedder:
                embedded = await self.embed(sorted(rows))
            if request.first_role == "draft":
                await self.prepare("draft")
        except DecisionError as error:
            if request.fit and request.fit.target.uses_embedder:
                raise explain_need(profile, error) from None
            warn(f"cascade: the target answers every row. {error.message}")
            self._request = request = request.model_copy(update={"cascade": False})
        if embedded and profile.embedder:
            check_weights(profile.embedder.weights, embedded.weights, "embedder")
        answers: dict[int, Answers] = {}
        for role in dict.fromkeys([request.first_role, "target"]):
            if pending := sorted(rows - self.failed - answers.keys()):
                answers |= await self._answer_with(role, pending, embedded)
        return dict(sorted(answers.items()))

    async def _answer_with(
        self, role: Role, rows: list[int], embedded: Embedded | None
    ) -> dict[int, Answers]:
        request, fields = self._request, self._dataset.fields
        weights = (
            embedded if embedded and role == "embedder" else await self.prepare(role)
        ).weights
        # Made first, as it refuses a profile that does not fit.
        reporter = Reporter(request, fields, role, weights, "", is_cascaded=request.is_cascade)
        for warning in reporter.warnings if role == request.first_role else []:
            warn(warning)
        if role == "embedder":
            scores = dict.fromkeys(rows, make_even_scores(fields))
        else:
            scores = (await self.score(role, rows)).rows
        answers = {}
        for n, own in scores.items():
            vector = embedded.vectors[n] if embedded else None
            result = reporter.report(ContextScores(own, {}, _NO_USAGE, None), vector)
            if role == "target" or is_sure(result.fields, request.cascade_threshold):
                answers[n], self.answered_by[n] = result.fields, role
        return answers

    def _leave_out(self, row: int, cause: str) -> None:
        self.failed.add(row)
        warn(f"{self._dataset.rows[row].place} is left out: {cause}")
