"""The code behind `vllm serve`'s two decision routes, on one of our engines."""

from contextlib import contextmanager
from unittest import mock

from vllm.entrypoints.generate.structured_decisions.protocol import StructuredDecisionRequest
from vllm.entrypoints.generate.structured_decisions.serving import ServingStructuredDecisions
from vllm.entrypoints.openai.decisions import strategies
from vllm.entrypoints.openai.decisions.protocol import DecisionRequest
from vllm.entrypoints.openai.decisions.serving import OpenAIServingDecisions
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.renderers.online_renderer import OnlineRenderer


class StockDecisions:
    """Each question is an ordinary request, which none of the tree pass touches."""

    def __init__(self, llm):
        renderer = OnlineRenderer(llm.model_config, llm.renderer, request_logger=None)
        kind = strategies.select_read_strategy(llm.model_config, ["generate"])
        strategy = kind(strategies.ReadContext(llm, renderer))
        self._parts = OpenAIServingModels(llm, [BaseModelPath(name="m", model_path="m")]), strategy
        self.prompts = []
        """The tokens of the last request's questions."""

    async def system_one(self, body):
        request = StructuredDecisionRequest(model="m", **body)
        with self._noting_prompts():
            return (await ServingStructuredDecisions(*self._parts).create_decision(request)).answers

    async def openai(self, body):
        request = DecisionRequest(model="m", **body)
        with self._noting_prompts():
            reply = await OpenAIServingDecisions(*self._parts).create_decisions(request)
        return reply.model_dump()["answers"]

    @contextmanager
    def _noting_prompts(self):
        stock = strategies.next_token_label_reads
        with mock.patch.object(strategies, stock.__name__, wraps=stock) as spy:
            yield
        self.prompts = [own["prompt_token_ids"] for own in spy.call_args.args[1]]
