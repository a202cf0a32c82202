import math
import time

from decision.answers.fields import is_sure, make_even_scores
from decision.calibration.compatibility import MismatchError, check_setup, check_weights
from decision.calibration.correction import unpack
from decision.embedding import Embedder, Embeddings, cut_for_embedder
from decision.job import Job
from decision.schema.parse import read_fields
from decision.scoring.executor import QueueSlot
from decision.scoring.plan import count_returned_values
from decision.scoring.scores import ContextScores
from tokentree.threads import run_in_thread, with_checkpoints
from treeserve_client.wire.contexts import ContextError, read_context
from treeserve_client.wire.errors import DecisionError, InvalidRequestError, NoEmbedderError
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import ResultUsage


class EmbedderJob(Job):
    """One request on the embedder, which must `embed` before it can `score`.

    No stage needs the target, which may stay asleep.
    """

    _embeddings: Embeddings
    _texts: list[str]

    def __init__(self, request: DecisionRequest) -> None:
        """Checks the request against its profile. Blocks, so use a thread."""
        started, fields = time.perf_counter(), read_fields(request)
        check_setup(request, fields)
        assert request.calibration
        assert request.calibration.embedder
        self._space = request.calibration.embedder
        weights = self._space.weights  # `embed` refuses any others
        super().__init__(request.inherit_from_profile(), fields, "embedder", weights.model, weights)
        self._started = started
        self._num_cut_characters: dict[int, int] = {}

    async def prepare(self, limits: Limits, slot: QueueSlot | None = None) -> None:
        """Reads the contexts' texts."""
        await run_in_thread(self._read_all, limits)
        self._prepared = time.perf_counter()

    async def embed(self, embedder: Embedder | None) -> DecisionError | None:
        """Gives the embedder's fault, if the target can answer without it. Raises it otherwise."""
        try:
            if embedder is None:
                raise NoEmbedderError
            # Even for no contexts, as only its reply says which embedder it is.
            self._embeddings = await embedder.embed(self._texts or [""], self._space.prompt)
        except DecisionError as error:
            if not self.request.target_needs_embedder:
                return error
            need = f"calibration: the profile needs the embedder {self._model_name}"
            raise DecisionError.of(error.code, f"{need}: {error.message}") from None
        check_weights(self._space.weights, self._embeddings.weights, "embedder")
        if len(unpack(self._space.mean)) != self._embeddings.vectors.shape[1]:
            raise MismatchError("calibration: the profile was made with vectors of another length")
        return None

    async def score(self, slot: QueueSlot | None = None) -> None:
        """Answers only the contexts that it is sure of."""
        await run_in_thread(self._answer_sure)

    @property
    def is_complete(self) -> bool:
        return not self._unanswered

    def _read_all(self, limits: Limits) -> None:
        count = len(self.request.contexts)
        limits.check_returned_values(count * count_returned_values(self.fields, self.request))
        self._texts = [self._read(index) for index in with_checkpoints(range(count))]

    def _read(self, index: int) -> str:
        """A context that has no text for the embedder fails."""
        try:
            text, *others = read_context(self.request.contexts[index])
            if others or not isinstance(text, str):
                raise ContextError("has an image, which the profile's embedder cannot read")
            kept = cut_for_embedder(text, self.request.truncate)
        except ContextError as problem:
            self._fail(index, InvalidRequestError(f"contexts[{index}] {problem}"))
            return ""
        self._num_cut_characters[index] = len(text) - len(kept)
        return kept

    def _answer_sure(self) -> None:
        even, threshold = make_even_scores(self.fields), self.request.cascade_threshold
        for index in with_checkpoints(self._unanswered):
            scores = ContextScores(even, {}, self._measure_usage(index), None)
            result = self._reporter.report(scores, self._embeddings.vectors[index])
            if is_sure(result.fields, threshold):
                self._results[index] = result

    def _measure_usage(self, index: int) -> ResultUsage:
        """What was cut is taken to have as many tokens to a character as what was read."""
        num_tokens = self._embeddings.num_tokens[index]
        num_cut = math.ceil(num_tokens * self._num_cut_characters[index] / len(self._texts[index]))
        return ResultUsage(
            context_tokens=num_tokens,
            scored_rows=0,
            truncated_tokens=num_cut if self.request.truncate else None,
        )
