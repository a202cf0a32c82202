"""The model's chat template, reduced to the text around the catalogue and the context."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from threading import Lock
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The template is rendered once, around these, so users' text never passes through Jinja.
_CATALOGUE, _CONTEXT, _ANSWER = "@@catalogue@@", "@@context@@", "@@answer@@"
_THOUGHT = "@@thought@@"
_MARKERS = re.compile(f"({_CATALOGUE}|{_CONTEXT}|{_ANSWER}|{_THOUGHT})")
_TAG = r"((?:\w+:)?(?:think|thinking|thought|reasoning))"
_OPEN_THOUGHT, _CLOSED_THOUGHT = re.compile(rf"<{_TAG}>\s*$"), re.compile(rf"</{_TAG}>\s*$")
# Some templates print the date. Scores should not change at midnight.
_DATE = datetime(2026, 1, 1)
_CLOCK_LOCK = Lock()

_Message = dict[str, str]
_WITH_SYSTEM = [{"role": "system", "content": _CATALOGUE}, {"role": "user", "content": _CONTEXT}]
_WITHOUT_SYSTEM = [{"role": "user", "content": f"{_CATALOGUE}\n\n{_CONTEXT}"}]
_REPLY = {"role": "assistant", "content": _ANSWER}
_THOUGHTFUL_REPLY = _REPLY | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)


class ChatFrame(NamedTuple):
    """A prompt is: opening, catalogue, lead, message, closing, answer.

    Each example goes before the message, as: its message, `reply`, its answer, `follow`. The
    defaults of those two keep the examples within one turn.
    """

    opening: str
    lead: str
    closing: str
    reply: str = "\n"
    follow: str = "\n\n"
    bridge: str = ""
    """If the closing begins a thought, this ends it."""


def find_frame(tokenizer: "PreTrainedTokenizerBase", takes_parts: bool = False) -> ChatFrame:
    """With `takes_parts`, the template gets each message's content as a list of one text."""
    if not tokenizer.chat_template:
        has_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        return ChatFrame(str(tokenizer.bos_token) if has_bos else "", "\n\n", "\n")
    template = _Template(tokenizer, takes_parts, is_thinking=False)
    messages, frame = template.find_start()
    # A finished reply shows what else precedes an answer: an empty thought, or a channel's name.
    finished = template.split([*messages, _REPLY], _ANSWER)
    if finished and finished[:2] == [*frame[:2]] and finished[2].startswith(frame.closing):
        frame = frame._replace(closing=finished[2])
    if thought := _OPEN_THOUGHT.search(frame.closing):
        return frame._replace(closing=f"{frame.closing}\n</{thought[1]}>\n\n")
    return frame


def find_thinking_frame(
    tokenizer: "PreTrainedTokenizerBase", takes_parts: bool = False
) -> ChatFrame | None:
    """With the template's own block for a thought, if it has one."""
    if not tokenizer.chat_template:
        return None
    template = _Template(tokenizer, takes_parts, is_thinking=True)
    messages, frame = template.find_start()
    if finished := template.split([*messages, _THOUGHTFUL_REPLY], _THOUGHT, _ANSWER):
        return frame._replace(closing=finished[2], bridge=finished[3])
    if not (thought := _CLOSED_THOUGHT.search(find_frame(tokenizer, takes_parts).closing)):
        return None
    start = "" if _OPEN_THOUGHT.search(frame.closing) else f"<{thought[1]}>\n"
    return frame._replace(closing=frame.closing + start, bridge=f"\n</{thought[1]}>\n\n")


class _Template(NamedTuple):
    tokenizer: "PreTrainedTokenizerBase"
    takes_parts: bool
    is_thinking: bool

    def find_start(self) -> tuple[list[_Message], ChatFrame]:
        """The first messages that it can hold, and its frame up to where a reply is generated."""
        for messages in (_WITH_SYSTEM, _WITHOUT_SYSTEM):
            if pieces := self.split(messages):
                chat = self.split([*messages, _REPLY, _WITH_SYSTEM[1]], _ANSWER, _CONTEXT)
                turns = chat[2:4] if chat and chat[:2] == pieces[:2] else []
                return messages, ChatFrame(*pieces, *turns)
        raise ValueError("the model's chat template does not render a user's message")

    def split(self, messages: Sequence[_Message], *later_markers: str) -> list[str] | None:
        """The text around the catalogue, the context and these, if it holds them in that order."""
        try:
            with _fixed_date():
                text = self.tokenizer.apply_chat_template(
                    [self._wrap(message) for message in messages],
                    tokenize=False,
                    add_generation_prompt=messages[-1]["role"] == "user",
                    enable_thinking=self.is_thinking,
                    thinking=self.is_thinking,
                )
        except TemplateError:
            return None
        pieces = _MARKERS.split(str(text))
        return pieces[::2] if pieces[1::2] == [_CATALOGUE, _CONTEXT, *later_markers] else None

    def _wrap(self, message: _Message) -> dict[str, Any]:
        if not self.takes_parts:
            return message
        return {**message, "content": [{"type": "text", "text": message["content"]}]}


@contextmanager
def _fixed_date() -> Iterator[None]:
    """A template can be given no function, so its clock is swapped where transformers reads it."""
    from transformers.utils import chat_template_utils

    names = vars(chat_template_utils)
    with _CLOCK_LOCK:
        names["datetime"] = SimpleNamespace(now=lambda: _DATE)
        try:
            yield
        finally:
            names["datetime"] = datetime
