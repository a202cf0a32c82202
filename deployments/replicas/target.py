from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from typing import Any, cast

from ray.serve.handle import DeploymentHandle

from deployments.cluster.autoscaling import Peak
from deployments.cluster.resources import Reservation
from deployments.cluster.turns import taking_turns
from deployments.config import TargetConfig
from deployments.messages import GenerationWork, Refusal, VerifyWork
from deployments.metrics import TargetMetrics
from deployments.replicas.draft_pool import DraftPool
from deployments.replicas.logits import fetch_logits
from deployments.replicas.model import ModelReplica
from speculative.options import SpeculationOptions
from speculative.request import VerifyRequest, VerifyResponse
from speculative.validation import validate_draft
from tokentree.scorer import Attachments, Reasoning, Thought
from treepass.models.adapters import find_adapters
from treeserve_client.wire.errors import DecisionError


class TargetReplica(ModelReplica):
    """One replica of the model. Beside scoring, it verifies and generates."""

    async def __init__(  # type: ignore[misc]
        self,
        own: Reservation,
        speculation: SpeculationOptions,
        drafter_args: dict[str, Any] | None = None,
        draft: DeploymentHandle[Any] | None = None,
        is_draft_on_standby: bool = False,
    ) -> None:
        super().__init__(own)
        config = cast(TargetConfig, own.config)
        name, adapters = config.served_name, find_adapters(config.adapters)
        # The other models ask for their turns only after their imports, so this one starts first.
        with taking_turns(own.shares_card):
            from treepass.config.build import EngineFeatures
            from treepass.frontend.openai_api import Generator

            features = EngineFeatures(
                speculation, drafter_args, config.shared_step_tokens, adapters=adapters
            )
            await self._start_engine(
                own, name, config.budget_tokens, scorer=config.scorer, features=features
            )
        self._generations = Peak()
        self._speculation = speculation
        self._drafters = DraftPool(draft, self._engine.add_drafter) if draft else None
        self._is_draft_on_standby = is_draft_on_standby
        self._reasoner = self
        self._generator = Generator(
            self._engine,
            name,
            TargetMetrics().count_step,
            config.tool_parser,
            config.chat_template,
            config.chat_template_kwargs,
        )

    async def verify(self, work: VerifyWork) -> VerifyResponse | Refusal | DecisionError:
        return await self._guard(lambda: self._verify(work.request))

    async def generate(self, work: GenerationWork) -> AsyncGenerator[str | Refusal | DecisionError]:
        generation, drafters = work.generation, self._drafters
        if self._is_draft_on_standby and not generation.speculation:
            drafters = None
        pool = drafters.NAME if drafters else None
        chunks = self._generator.generate(generation, self._speculation, pool)
        is_drafted = generation.speculation is not False and not generation.prediction
        with self._generating(drafters if is_drafted else None):
            async with aclosing(chunks):
                while chunk := await self._guard(lambda: anext(chunks, "")):
                    yield chunk
                    if not isinstance(chunk, str):
                        return

    async def reason(
        self, prompt: list[int], reasoning: Reasoning, attachments: Attachments
    ) -> Thought:
        """Drafted as a generation is that does not set `speculation`."""
        drafters = None if self._is_draft_on_standby else self._drafters
        pool = drafters.NAME if drafters else None
        with self._generating(drafters):
            return await self._generator.reason(
                prompt, reasoning, attachments, self._speculation, pool
            )

    @contextmanager
    def _generating(self, drafters: DraftPool | None) -> Iterator[None]:
        with self._generations.add(1), drafters.use() if drafters else nullcontext():
            yield

    async def _verify(self, request: VerifyRequest) -> VerifyResponse:
        from treepass.frontend.verify_api import answer_verify

        engine, logits = self._engine, await fetch_logits(request.draft_logits)
        distribution = validate_draft(request, logits, engine.vocab_size, engine.scorer.max_tokens)
        cost = len(request.prompt_token_ids) + sum(map(len, request.paths))
        with self._queued_tokens.add(cost):
            async with self._budget.hold(cost, cost):
                return await answer_verify(engine.scorer, request, distribution)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._engine.load
        return {
            "queued_tokens": self._queued_tokens.take(),
            "running_sequences": max(load.num_running, self._generations.take()),
            "cache_use": load.cache_use,
        }
