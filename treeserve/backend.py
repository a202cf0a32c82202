"""Where a command's decisions come from: a server, or a model in this process."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from _treeserve_shadowing import check_not_shadowed
from decision import DecisionRequest, DecisionResponse
from decision.errors import UnavailableError
from treeserve.environment import NO_GPU, Device, keep_local

if TYPE_CHECKING:
    from decision.scoring.executor import LocalExecutor
    from treepass.frontend.engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Backend(Protocol):
    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse: ...
    async def find_model(self) -> str: ...
    async def start(self) -> None: ...
    async def close(self) -> None: ...


class LocalModel:
    """One engine, and no cluster."""

    _engine: "Engine | None" = None
    _executor: "LocalExecutor"

    def __init__(
        self, model: str, engine_args: Mapping[str, Any], device: Device | None = None
    ) -> None:
        self._model, self._engine_args, self._device = model, engine_args, device

    async def find_model(self) -> str:
        return self._model

    async def start(self) -> None:
        keep_local()
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        try:
            check_not_shadowed("treepass")
            from treepass import CPU_ENVIRONMENT, check_vllm_version

            check_vllm_version()
            if self._device == "cpu":
                os.environ.update(CPU_ENVIRONMENT)
            from treepass.frontend.engine import Engine, has_gpu

            if self._device == "gpu" and not has_gpu():
                raise RuntimeError(NO_GPU)
            args = {"use_tqdm_on_load": False, **self._engine_args}
            self._engine = await Engine.start(self._model, args)
            self._executor = self._engine.as_executor(self._model)
        except Exception as error:
            raise UnavailableError(f"cannot start {self._model}: {error}") from None

    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        from decision import pipeline

        try:
            return await pipeline.decide(DecisionRequest.from_data(request), self._executor)
        except Exception:
            if self._engine and self._engine.is_dead:
                raise UnavailableError("the model's engine has died") from None
            raise

    async def close(self) -> None:
        if self._engine:
            self._engine.shutdown()
