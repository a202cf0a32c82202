"""Keeps a control token that a user typed in a chat request from acting as one."""

from dataclasses import replace
from typing import Any

from vllm.renderers import BaseRenderer, ChatParams

from decision.prompt.encoder import Encoder
from treepass.patches import wrap

_ATTACHMENTS = ("tools", "documents")


def keep_chat_as_text(renderer: BaseRenderer[Any], encoder: Encoder, window: int) -> None:
    """Assistant messages are the model's own, and keep theirs, such as <think>."""

    seal = encoder.seal

    async def render(stock_render: Any, messages: list[Any], params: ChatParams) -> Any:
        conversation, prompt = await stock_render(messages, params)
        variables = params.chat_template_kwargs
        attachments = {key: seal(variables[key]) for key in _ATTACHMENTS if key in variables}
        sealed_params = replace(params, chat_template_kwargs=variables | attachments)
        sealed = [m if m["role"] == "assistant" else seal(m) for m in messages]
        # Mistral's renderer gives tokens, not text, and takes no text for a control token.
        if "prompt" in prompt and (sealed, sealed_params) != (messages, params):
            _, rendered = await stock_render(sealed, sealed_params)
            text = encoder.unseal(encoder.trust(rendered["prompt"]))
            if encoder.is_far_longer(text, window):
                size = len(text.encode())
                raise ValueError(f"the chat has {size:,} bytes, and the window {window:,} tokens")
            prompt["prompt_token_ids"] = encoder.encode(text)
        return conversation, prompt

    wrap(renderer, "render_messages_async", render)
