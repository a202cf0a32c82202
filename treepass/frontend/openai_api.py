"""OpenAI's completions and chat, through vLLM's own serving layer."""

import json
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.renderers.types import ChatTemplateConfig

from decision.prompt.encoder import Encoder
from speculative.generation import Generation
from speculative.options import SpeculationOptions
from speculative.target.sequence import Speculation
from tokentree.scorer import Attachments, Reasoning, Thought
from tokentree.threads import run_in_thread
from tokentree.tree import Ints
from treepass.frontend.chat_text import keep_chat_as_text
from treepass.frontend.engine import Engine
from treepass.frontend.reasoner import EngineReasoner
from treepass.frontend.usage import RequestUsage, StepUsage, UsageTracker
from treepass.messages.payload import speculation_args
from treeserve_client.wire.errors import DecisionError, InvalidRequestError, explain


class Generator:
    def __init__(
        self,
        engine: Engine,
        name: str,
        on_step: Callable[[StepUsage], None] = lambda _: None,
        tool_parser: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._engine, llm = engine, engine.llm
        self._tracker = UsageTracker(llm.output_processor, on_step)
        self._encoder = Encoder(engine.tokenizer_spec)
        keep_chat_as_text(llm.renderer, self._encoder, llm.model_config.max_model_len)
        llm.renderer.set_chat_template_config(
            ChatTemplateConfig(
                chat_template=load_chat_template(chat_template),
                default_chat_template_kwargs=chat_template_kwargs,
            )
        )

        chat: dict[str, Any] = {
            "request_logger": None,
            "enable_auto_tools": tool_parser is not None,
            "tool_parser": tool_parser,
            "reasoning_parser": llm.vllm_config.structured_outputs_config.reasoning_parser,
        }
        renderer = OnlineRenderer(llm.model_config, llm.renderer, **chat)
        models = OpenAIServingModels(llm, [BaseModelPath(name=name, model_path=name)])
        models.lora_requests.update(engine.inputs.adapters)
        shared: dict[str, Any] = {"online_renderer": renderer, "enable_prompt_tokens_details": True}
        self._chat = OpenAIServingChat(llm, models, "assistant", **shared, **chat)
        self._completion = OpenAIServingCompletion(llm, models, request_logger=None, **shared)
        for serving in (OpenAIServingChat, OpenAIServingCompletion):
            logging.getLogger(serving.__module__).addFilter(_hide_callers_text)

    async def generate(
        self, generation: Generation, options: SpeculationOptions, pool: str | None
    ) -> AsyncGenerator[str]:
        """The response's JSON, or each chunk's. Raises `DecisionError`.

        `pool` names the drafters to use, as they were given to `Engine.add_drafter`.
        """
        speculation = await self._admit(generation, options, pool)
        with self._tracker.open() as counts:
            reply = await self._start(generation, counts, speculation)
            if isinstance(reply, BaseModel):
                yield _add_usage(reply.model_dump_json(), counts)
                return
            async with aclosing(reply) as events:
                async for event in events:
                    chunk = event.removeprefix("data: ").rstrip()
                    if chunk.startswith('{"error"'):
                        raise _to_error(ErrorResponse.model_validate_json(chunk))
                    if chunk != "[DONE]":
                        yield _add_usage(chunk, counts) if '"usage":{' in chunk else chunk

    async def reason(
        self,
        prompt: list[int],
        reasoning: Reasoning,
        attachments: Attachments,
        options: SpeculationOptions,
        pool: str | None,
    ) -> Thought:
        """A decision's thought, drafted and counted as a completion is."""
        speculation = await self._admit(Generation(is_chat=False, body={}), options, pool)
        with self._tracker.open() as counts:
            reasoner = EngineReasoner(self._engine.inputs, speculation, f"thought-{counts.id}")
            return await reasoner.reason(prompt, reasoning, attachments)

    async def _admit(
        self, generation: Generation, options: SpeculationOptions, pool: str | None
    ) -> Speculation | None:
        obstacles = [*self._engine.draft_obstacles]
        if generation.body.get("use_beam_search"):  # which makes a new request for each token
            obstacles.append("use_beam_search")
        # A lookup drafts only some texts, so it does not meet a demand for drafts.
        if not (pool or generation.prediction or (options.lookup and not generation.speculation)):
            obstacles.append("a server that has no drafter")
        if generation.speculation and obstacles:
            raise InvalidRequestError(f"speculation cannot go with {'; '.join(obstacles)}")
        if obstacles or generation.speculation is False:
            return None
        if not generation.prediction:
            return Speculation(options, pool)
        prediction = await run_in_thread(self._encode_prediction, generation.prediction)
        return Speculation(options, prediction=prediction)

    def _encode_prediction(self, text: str) -> Ints:
        window = self._engine.llm.model_config.max_model_len
        limit = f"the model's window is {window:,} tokens"
        if self._encoder.is_far_longer(text, window):
            raise InvalidRequestError(f"prediction: has {len(text.encode()):,} bytes, but {limit}")
        if len(tokens := self._encoder.encode(text)) > window:
            raise InvalidRequestError(f"prediction: has {len(tokens):,} tokens, but {limit}")
        return np.array(tokens, np.int32)

    def _skip_far_start(self, request: ChatCompletionRequest | CompletionRequest) -> None:
        """vLLM would tokenise a huge text whole, only to keep its end."""
        if isinstance(request, ChatCompletionRequest):
            # Told the side, it cuts first. It then drops a BOS too, which a chat has in its text.
            request.truncation_side = "left"
            return
        reach = self._engine.llm.model_config.max_model_len * self._encoder.max_token_bytes

        def cut(prompt: Any) -> Any:
            return prompt[-reach:] if isinstance(prompt, str) else prompt

        prompt = request.prompt
        request.prompt = list(map(cut, prompt)) if isinstance(prompt, list) else cut(prompt)

    async def _start(
        self, generation: Generation, counts: RequestUsage, speculation: Speculation | None
    ) -> BaseModel | AsyncGenerator[str]:
        ours = {
            "request_id": counts.id,
            "vllm_xargs": speculation and speculation_args(speculation),
        }
        request = _parse(generation).model_copy(update=ours)
        if request.truncate_prompt_tokens and not request.truncation_side:
            self._skip_far_start(request)
        reply: BaseModel | AsyncGenerator[str]
        try:
            if isinstance(request, ChatCompletionRequest):
                reply = await self._chat.create_chat_completion(request)
            else:
                reply = await self._completion.create_completion(request)
        except ValidationError as error:
            # vLLM checks a message's tool calls only as it reads them.
            raise InvalidRequestError(f"messages: {explain(error)}") from None
        except Exception as error:
            reply = create_error_response(error)
        if isinstance(reply, ErrorResponse):
            raise _to_error(reply)
        return reply


def _parse(generation: Generation) -> ChatCompletionRequest | CompletionRequest:
    """Whatever fails here is the caller's mistake, even where vLLM's checks trip over it."""
    kind = ChatCompletionRequest if generation.is_chat else CompletionRequest
    try:
        return kind.model_validate(generation.body)
    except ValidationError as error:
        raise InvalidRequestError(explain(error, data=generation.body)) from None
    except (AttributeError, LookupError, TypeError):
        raise InvalidRequestError("a key holds a value of the wrong type") from None
    except Exception as error:
        raise _to_error(create_error_response(error)) from None


def _add_usage(response_json: str, counts: RequestUsage) -> str:
    response = json.loads(response_json)
    if usage := response.get("usage"):
        usage["completion_tokens_details"] = (usage.get("completion_tokens_details") or {}) | {
            "accepted_prediction_tokens": counts.num_accepted,
            "rejected_prediction_tokens": counts.num_rejected,
        }
    return json.dumps(response, separators=(",", ":"))


def _to_error(response: ErrorResponse) -> DecisionError:
    is_servers_fault = response.error.code >= 500 and response.error.code != 501
    return (DecisionError if is_servers_fault else InvalidRequestError)(response.error.message)


def _hide_callers_text(record: logging.LogRecord) -> bool:
    """vLLM logs a stream's exception, whose message may quote the request."""
    if record.exc_info:
        record.msg, record.exc_info = f"{record.msg} ({type(record.exc_info[1]).__name__})", None
    return True
