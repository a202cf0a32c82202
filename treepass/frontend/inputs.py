"""Sends a prompt to the engine with its attachments."""

from collections.abc import Mapping
from typing import Self

from vllm import RequestOutput, SamplingParams
from vllm.inputs import EngineInput, tokens_input
from vllm.lora.request import LoRARequest
from vllm.utils import random_uuid
from vllm.v1.engine.async_llm import AsyncLLM

from tokentree.scorer import NO_ATTACHMENTS, Attachments
from treepass.frontend.vision import ImageReader
from treepass.messages.payload import mark_as_bulk
from treepass.models.adapters import Adapter
from treeserve_client.wire.errors import quote_first


class EngineInputs:
    def __init__(self, llm: AsyncLLM, adapters: Mapping[str, LoRARequest]) -> None:
        self.llm, self.adapters, self.images = llm, adapters, ImageReader(llm)

    @classmethod
    async def load(cls, llm: AsyncLLM, adapters: Mapping[str, Adapter]) -> Self:
        """Loads the adapters now, so that a bad one stops the start and not a running engine."""
        requests = {}
        for number, (name, adapter) in enumerate(adapters.items(), 1):
            requests[name] = LoRARequest(name, number, str(adapter.folder))
            try:
                await llm.add_lora(requests[name])
                by_rank = await llm.collective_rpc("list_unused_weights", args=(number,))
            except Exception as error:
                raise ValueError(f"adapter {name}: {error}") from None
            if unused := sorted(set.intersection(*map(set, by_rank))):
                raise ValueError(
                    f"adapter {name}: vLLM would ignore its weights for {quote_first(unused)}."
                    " If it was made for this model, merge it into the model instead"
                )
        return cls(llm, requests)

    async def run(
        self,
        prompt: list[int],
        params: SamplingParams,
        attachments: Attachments = NO_ATTACHMENTS,
        request_id: str | None = None,
    ) -> RequestOutput:
        """Gives the last output."""
        inputs: EngineInput = tokens_input(prompt, cache_salt=attachments.cache_salt)
        if attachments.images:
            inputs = attachments.images | inputs | {"type": "multimodal"}
        if attachments.is_bulk:
            mark_as_bulk(params)
        adapter = self.adapters[attachments.adapter] if attachments.adapter else None
        outputs = self.llm.generate(
            inputs, params, request_id or random_uuid(), lora_request=adapter
        )
        return [output async for output in outputs][-1]
