"""A target and its embedders, behind the same protocol as a server."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from decision import pipeline
from decision.embedding import Embeddings
from treeserve.local import DEFAULT_EMBEDDER, NO_EMBEDDER
from treeserve.local.target import LocalTarget, starting
from treeserve.local.targets import Targets
from treeserve_client.backend import Backend
from treeserve_client.wire.embeddings import EmbeddingRequest, EmbeddingResponse
from treeserve_client.wire.errors import NoEmbedderError, UnavailableError
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import DecisionRequest, Task
from treeserve_client.wire.response import DecisionResponse, TaskDescription

if TYPE_CHECKING:
    from treepass.models.embedder import SentenceEmbedder


class EngineDiedError(UnavailableError):
    pass


class LocalEmbedder:
    """An `Embedder`. It runs on the CPUs, as an engine that starts later wants most of a card."""

    _embedder: "SentenceEmbedder | None" = None

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision

    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        if self._name == NO_EMBEDDER:
            raise NoEmbedderError(f"the embedder is set to {NO_EMBEDDER}")
        if self._embedder is None:
            with starting(f"the embedder {self._name}"):
                from treepass.models.embedder import SentenceEmbedder

                self._embedder = SentenceEmbedder(self._name, self._revision)
        return await self._embedder.embed(texts, prompt)


class LocalModels(Backend):
    """Without an `embedder`, it runs the one that each profile was made with."""

    def __init__(self, targets: Targets, embedder: str | None = None) -> None:
        self._targets, self._embedder_name = targets, embedder
        self.target = targets.first
        self._embedders: dict[tuple[str, str | None], LocalEmbedder] = {}

    async def describe(self, task: Mapping[str, Any]) -> TaskDescription:
        parsed = Task.from_data(self._name_adapter(task))
        async with self._use_target_of(parsed) as target:
            return await pipeline.describe(parsed, target, embedder=self._find_embedder_of(parsed))

    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        parsed = DecisionRequest.from_data(self._name_adapter(request))
        embedder = self._find_embedder_of(parsed)
        async with self._use_target_of(parsed) as target:
            try:
                return await pipeline.decide(parsed, target, embedder=embedder)
            except Exception:
                if target.is_dead:
                    raise EngineDiedError("the model's engine has died") from None
                raise

    async def embed(
        self, request: Mapping[str, Any], wanted: Weights | None = None
    ) -> EmbeddingResponse:
        asked = EmbeddingRequest.from_data(request)
        embeddings = await self._find_embedder(wanted).embed(asked.input, asked.prompt)
        return embeddings.to_response(asked.encoding_format)

    async def list_models(self) -> list[str]:
        return [self.target.name, *filter(None, [self.target.adapter])]

    def can_choose(self, model: str) -> bool:
        return self._targets.find(model) is not self.target

    async def find_fingerprint(self, model: str | None = None) -> str:
        return self._targets.find(model).find_fingerprint()

    async def close(self) -> None:
        self._targets.close()

    def _use_target_of(self, task: Task) -> AbstractAsyncContextManager[LocalTarget]:
        made_with = task.calibration.target.weights.model if task.calibration else None
        return self._targets.use(task.model or made_with)

    def _name_adapter(self, task: Mapping[str, Any]) -> dict[str, Any]:
        return {**task, "model": task.get("model") or self.target.adapter}

    def _find_embedder_of(self, task: Task) -> LocalEmbedder:
        space = task.calibration and task.calibration.embedder
        return self._find_embedder(space.weights if space else None)

    def _find_embedder(self, wanted: Weights | None) -> LocalEmbedder:
        key: tuple[str, str | None] = self._embedder_name or DEFAULT_EMBEDDER, None
        if wanted and not self._embedder_name:
            key = wanted.model, wanted.revision
        return self._embedders.setdefault(key, LocalEmbedder(*key))
