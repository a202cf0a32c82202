"""The model's chat template, reduced to the text around the catalogue and the context."""

import re
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple
from unittest.mock import patch

from jinja2 import TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The template is rendered once, around these, so users' text never passes through Jinja.
_CATALOGUE, _CONTEXT, _ANSWER = "@@catalogue@@", "@@context@@", "@@answer@@"
_OPEN_THOUGHT = re.compile(r"<((?:\w+:)?(?:think|thinking|thought|reasoning))>\s*$")
# Some templates print the date. Scores should not change at midnight.
_DATE = datetime(2026, 1, 1)


class ChatFrame(NamedTuple):
    """A prompt is: opening, catalogue, lead, context, closing, answer."""

    opening: str
    lead: str
    closing: str

    def ask(self, question: str) -> "ChatFrame":
        """With the user's message being `question`, a format string of `context`."""
        before, after = question.format(context=_CONTEXT).split(_CONTEXT)
        lead, closing = self.lead + before, after + self.closing
        # A word on each side keeps the context from changing the catalogue's or answer's tokens.
        return ChatFrame(
            self.opening,
            lead if lead.strip() else "\n\nThe text:\n",
            closing if closing.strip() else "\n\nThe answer:\n",
        )


def find_frame(tokenizer: "PreTrainedTokenizerBase") -> ChatFrame:
    joined = f"{_CATALOGUE}\n\n{_CONTEXT}"
    if tokenizer.chat_template:
        text = _render(tokenizer, system=_CATALOGUE, user=_CONTEXT)
        text = text or _render(tokenizer, user=joined)
        if text is None:
            raise ValueError("the model's chat template does not render a user's message")
    else:
        has_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        text = f"{tokenizer.bos_token if has_bos else ''}{joined}\n"
    return ChatFrame(*re.split(f"{_CATALOGUE}|{_CONTEXT}", text))


def _render(tokenizer: "PreTrainedTokenizerBase", **turns: str) -> str | None:
    """The conversation up to the answer's first character, unless the template cannot hold it."""

    def apply(turns: dict[str, str], *, add_generation_prompt: bool) -> str:
        try:
            with patch("transformers.utils.chat_template_utils.datetime", now=lambda: _DATE):
                text = tokenizer.apply_chat_template(
                    [{"role": role, "content": content} for role, content in turns.items()],
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    enable_thinking=False,
                    thinking=False,
                )
        except TemplateError:
            return ""
        return str(text)

    text = apply(turns, add_generation_prompt=True)
    if re.findall(f"{_CATALOGUE}|{_CONTEXT}", text) != [_CATALOGUE, _CONTEXT]:
        return None
    # A finished reply shows what else precedes an answer: an empty thought, or a channel's name.
    finished = apply(turns | {"assistant": _ANSWER}, add_generation_prompt=False)
    if finished.startswith(text) and _ANSWER in finished:
        text = finished.partition(_ANSWER)[0]
    if thought := _OPEN_THOUGHT.search(text):
        text += f"\n</{thought[1]}>\n\n"
    return text
