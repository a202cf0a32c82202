"""An engine in this process, which starts when it is first needed."""

import asyncio
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any

from decision.prompt.formats import Questionnaire, Renderings
from decision.scoring.executor import JobProgress, LocalExecutor, Model
from tokentree.scorer import Scores
from tokentree.shard import Shard
from treepass import check_vllm_version
from treeserve.environment import NO_GPU, Device, starting_engine, turn_off_telemetry
from treeserve_client.wire.errors import UnavailableError

if TYPE_CHECKING:
    from treepass.frontend.engine import Engine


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
        self.name, self.adapter = name, adapter
        self._engine_args, self._device = engine_args, device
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

    async def render(
        self, questionnaire: Questionnaire, number: int, job: JobProgress
    ) -> Renderings:
        return await self._executor.render(questionnaire, number, job)

    def find_fingerprint(self) -> str:
        """Without starting the engine."""
        with starting(self.name):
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
            self.engine = None

    async def _start(self) -> "Engine":
        with starting(self.name), ExitStack() as stack:
            check_vllm_version()
            stack.enter_context(starting_engine(self._device))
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


@contextmanager
def starting(what: str) -> Iterator[None]:
    turn_off_telemetry()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    try:
        yield
    except Exception as error:
        raise UnavailableError(f"cannot start {what}: {error}") from None
