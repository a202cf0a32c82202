import asyncio
import time

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from decision import DecisionError, DecisionRequest, DecisionResponse
from decision.errors import DeadlineError, UnavailableError
from deployments.api import ModelCard, build_api
from deployments.config import AppConfig
from deployments.target import Target

TARGET_NAME = "Target"


class Router:
    """The application's front door. It holds no model, and imports neither PyTorch nor vLLM."""

    def __init__(self, config: AppConfig, target: DeploymentHandle[Target]) -> None:
        self._config, self._target = config, target
        self._app_name = serve.get_replica_context().app_name
        self._model = ModelCard(id=config.target.served_name, created=int(time.time()))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self)

    async def decide(self, request: DecisionRequest) -> DecisionResponse:
        """Raises `DecisionError`."""
        timeout_ms = request.timeout_ms or self._config.timeout_ms
        call = self._target.decide.remote(request)
        try:
            async with asyncio.timeout(timeout_ms / 1000):
                outcome: DecisionResponse | DecisionError = await call
        except TimeoutError:
            raise DeadlineError(f"no answer within {timeout_ms:,} ms (timeout_ms)") from None
        except (RayActorError, DeploymentUnavailableError):
            raise UnavailableError("the model's replica is not available; try again") from None
        finally:
            # Frees the engine after a deadline or a disconnect, and does nothing after an answer.
            call.cancel()
        if isinstance(outcome, DecisionError):
            raise outcome
        return outcome

    async def check_ready(self) -> None:
        """Raises `UnavailableError` unless the model can answer. Sends it no request."""
        status = await asyncio.to_thread(serve.status)
        target = status.applications[self._app_name].deployments[TARGET_NAME]
        if "RUNNING" not in target.replica_states and target.status != "HEALTHY":
            raise UnavailableError("the model is not running yet")

    def list_models(self) -> list[ModelCard]:
        return [self._model]
