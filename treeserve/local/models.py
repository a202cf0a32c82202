"""Models in this process, with no cluster. Each starts when it is first needed."""

import asyncio
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any

from _treeserve_shadowing import check_not_shadowed
from decision import pipeline
from decision.embedding import Embeddings, NoEmbedderError
from decision.embedding_api import EmbeddingRequest
from decision.scoring.executor import JobProgress, LocalExecutor
from decision.scoring.model import Model
from tokentree import Scores, Shard
from treeserve.backend import DEFAULT_EMBEDDER
from treeserve.environment import NO_GPU, Device, keep_local
from treeserve_client.wire.errors import UnavailableError
from treeserve_client.wire.profile import Profile
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse, Role

if TYPE_CHECKING:
    from treepass.frontend.engine import Engine
    from treepass.models.embedder import SentenceEmbedder


class EngineDiedError(UnavailableError):
    pass


class LocalTarget:
    """An `Executor`."""

    engine: "Engine | None" = None
    _executor: LocalExecutor

    def __init__(
        self,
        name: str,
        engine_args: Mapping[str, Any],
        device: Device | None = None,
        adapter: str | None = None,
    ) -> None:
        """`adapter` is a folder or a Hugging Face name, and also what a request calls it."""
        self._adapter_sources = {adapter: adapter} if adapter else {}
        self.name, self._engine_args, self._device = name, engine_args, device
        self._starting = asyncio.Lock()
        self._failure: UnavailableError | None = None

    async def get_model(self) -> Model:
        async with self._starting:
            if self._failure:
                raise self._failure
            try:
                self.engine = self.engine or await self._start()
            except UnavailableError as error:
                self._failure = error  # so that the requests behind this one do not each try
                raise
        return self._executor.model

    async def score(self, shard: Shard, number: int, job: JobProgress) -> list[Scores]:
        return await self._executor.score(shard, number, job)

    def find_fingerprint(self) -> str:
        """Without starting the engine."""
        with _starting(self.name):
            from treepass.models.adapters import find_adapters
            from treepass.models.weights import find_commit, identify_weights

            commit = find_commit(self.name, self._engine_args.get("revision"))
            weights = identify_weights(self.name, commit).model_dump()
            digests = [adapter.digest for adapter in find_adapters(self._adapter_sources).values()]
        settings = [self.name, weights, self._engine_args, self._device, *digests]
        return json.dumps([*settings, metadata.version("vllm")], sort_keys=True)

    @property
    def is_dead(self) -> bool:
        return bool(self.engine and self.engine.is_dead)

    def close(self) -> None:
        if self.engine:
            self.engine.shutdown()

    async def _start(self) -> "Engine":
        with _starting(self.name):
            from treepass import CPU_ENVIRONMENT, check_vllm_version

            check_vllm_version()
            if self._device == "cpu":
                os.environ.update(CPU_ENVIRONMENT)
            from treepass.config.build import EngineFeatures
            from treepass.frontend.engine import Engine, has_gpu
            from treepass.models.adapters import find_adapters

            if self._device == "gpu" and not has_gpu():
                raise RuntimeError(NO_GPU)
            features = EngineFeatures(adapters=find_adapters(self._adapter_sources))
            engine_args = {"use_tqdm_on_load": False, **self._engine_args}
            engine = await Engine.start(self.name, engine_args, features=features)
            self._executor = engine.as_executor(self.name)
            return engine


class LocalEmbedder:
    """It runs on the CPUs, as an engine that starts later wants nearly all of a card."""

    _embedder: "SentenceEmbedder | None" = None

    def __init__(self, name: str, revision: str | None = None) -> None:
        self._name, self._revision = name, revision

    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        if self._embedder is None:
            with _starting(f"the embedder {self._name} (--embedder)"):
                from treepass.models.embedder import SentenceEmbedder

                self._embedder = SentenceEmbedder(self._name, self._revision)
        return await self._embedder.embed(texts, prompt)


def choose_embedder(name: str | None, profile: Profile | None) -> LocalEmbedder:
    if not name and profile and profile.embedder:
        return LocalEmbedder(profile.embedder.weights.model, profile.embedder.weights.revision)
    return LocalEmbedder(name or DEFAULT_EMBEDDER)


@dataclass(frozen=True)
class LocalModels:
    """A `Backend`."""

    target: LocalTarget
    embedder: LocalEmbedder | None = None

    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        try:
            return await pipeline.decide(
                DecisionRequest.from_data(request), self.target, embedder=self
            )
        except Exception:
            if self.target.is_dead:
                raise EngineDiedError("the model's engine has died") from None
            raise

    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        if self.embedder is None:
            raise NoEmbedderError("--embedder is none")
        asked = EmbeddingRequest.from_data({"input": [*texts], "prompt": prompt})
        return await self.embedder.embed(asked.input, asked.prompt)

    async def find_name(self) -> str:
        return self.target.name

    async def find_fingerprint(self, request: Mapping[str, Any], role: Role) -> str:
        return self.target.find_fingerprint()

    async def start(self) -> None:
        await self.target.get_model()

    async def close(self) -> None:
        self.target.close()


@contextmanager
def _starting(what: str) -> Iterator[None]:
    keep_local()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    try:
        check_not_shadowed("treepass")
        yield
    except Exception as error:
        raise UnavailableError(f"cannot start {what}: {error}") from None
