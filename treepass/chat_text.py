"""Keeps a control token that a user typed in a chat message from acting as one."""

import json
from typing import Any

from vllm.renderers import BaseRenderer

from decision.encoder import Encoder


def keep_messages_as_text(renderer: BaseRenderer[Any], encoder: Encoder) -> None:
    """Assistant messages are the model's own, and keep theirs, such as <think>."""
    stock_render = renderer.render_messages_async

    async def render(messages: list[Any], params: Any) -> Any:
        conversation, prompt = await stock_render(messages, params)
        sealed: list[Any] = [_seal(message, encoder) for message in messages]
        if sealed != messages:
            _, rendered = await stock_render(sealed, params)
            text = encoder.unseal(encoder.trust(rendered["prompt"]))  # type: ignore[typeddict-item]
            prompt["prompt_token_ids"] = encoder.encode(text)  # type: ignore[typeddict-unknown-key]
        return conversation, prompt

    renderer.render_messages_async = render  # type: ignore[method-assign]


def _seal(message: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
    if message["role"] == "assistant":
        return message
    sealed: dict[str, Any] = json.loads(encoder.seal(json.dumps(message, ensure_ascii=False)))
    return sealed
