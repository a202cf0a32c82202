import logging

from decision import DecisionError, DecisionRequest, DecisionResponse
from decision.errors import UnavailableError
from deployments.config import AppConfig
from treepass import check_vllm_version


class Target:
    """One replica of the model."""

    async def __init__(self, config: AppConfig) -> None:  # type: ignore[misc]
        check_vllm_version()
        # Imported here, as the router and the app builder import this file and need no engine.
        from decision.compiler import Compiler
        from decision.decider import Decider
        from treepass.engine import Engine

        _log_through_serve()
        target = config.target
        self._engine = engine = await Engine.start(target.model, target.engine_args, target.scorer)
        compiler = Compiler(engine.tokenizer, engine.scorer.max_tokens)
        self._decider = Decider(target.served_name, engine.scorer, compiler, config.limits)

    async def decide(self, request: DecisionRequest) -> DecisionResponse | DecisionError:
        """Errors are returned: Serve would log a raised one, and its message may quote the user."""
        try:
            return await self._decider.decide(request)
        except DecisionError as error:
            return error
        except Exception as error:
            # Nor may vLLM's exceptions travel: unpickling one would load vLLM into the router.
            logging.getLogger("treeserve").exception("A decision failed.")
            if self._engine.is_dead:
                return UnavailableError("the model's engine stopped and is being replaced")
            return DecisionError(f"the decision failed with {type(error).__name__}; see the logs")

    async def check_health(self) -> None:
        if self._engine.is_dead:
            raise RuntimeError("the engine process has died")

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.shutdown()


def _log_through_serve() -> None:
    logger = logging.getLogger("treeserve")
    logger.parent = logging.getLogger("ray.serve")
