"""Where the fields' texts stand: together before the context, or each in a branch after it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from decision.prompt.chat_template import ChatFrame
from decision.prompt.encoder import Encoder
from decision.prompt.tokenize import Prompt, encode_branches
from decision.prompt.tokenizer import TokenizerSpec
from decision.prompt.wordings import QuestionWording, Wording
from decision.prompt.wordings.wording import join_paragraphs
from decision.schema.examples import Shot
from decision.schema.field import Field
from decision.schema.parse import field_error, find_description
from tokentree import Path, Reasoning
from treewire.errors import InvalidRequestError
from treewire.request import DecisionRequest

# Where the template has no word of its own before an answer.
_ANSWER_HEADING = "\n\nAnswer:\n"
# Where it has no block for a thought.
_THINK = "\n\nThink briefly about the text, and then answer."
_THOUGHT_START = "Let me think."
_ANSWER_STARTS = "Answer:", '{"'


class Branch(NamedTuple):
    """One question's tokens after a context: the stem, and then one of the paths."""

    stem: Path
    paths: list[Path]


@dataclass(frozen=True)
class PromptBuilder:
    encoder: Encoder
    spec: TokenizerSpec
    wording: Wording
    request: DecisionRequest

    def build(self, shots: Sequence[Shot]) -> tuple[Prompt, list[Branch]]:
        """With a branch for each of the wording's questions."""
        head, lead = self._write_head(shots)
        self._check_fits(head)
        questions = self.wording.list_questions()
        replies = [self.wording.write_replies(question) for question in questions]
        texts = [text for own in replies for text in own]
        after = self.wording.message.partition("{context}")[2]
        if isinstance(self.wording, QuestionWording):
            prompt, stems, paths = self._ask(self.wording, head, lead, after, texts)
        else:
            closing, bridge = after + self._frame.closing, self._frame.bridge
            prompt = Prompt(self.encoder, head, lead, closing, texts, bridge, self.spec.images)
            stems, paths = [()] * len(questions), prompt.paths
        remaining, pairs = iter(paths), zip(stems, replies, strict=True)
        return prompt, [Branch(stem, list(islice(remaining, len(own)))) for stem, own in pairs]

    def plan_reasoning(self, prompt: Prompt) -> Reasoning | None:
        if not self.request.reasoning_tokens:
            return None
        own = self.spec.thinking_frame
        stops = re.findall(r"<[^<>]+>|\S+", own.bridge)[:1] if own else _ANSWER_STARTS
        return Reasoning(self.request.reasoning_tokens, tuple(stops), prompt.bridge)

    def has_room(self, shots: Sequence[Shot]) -> bool:
        """Whether they leave half of the window to a context and its answer."""
        head, _ = self._write_head(shots)
        return not self._describe_excess(head, self.spec.max_tokens // 2)

    def overflow(self, figure: str) -> InvalidRequestError:
        parts = ["fields", "instructions"] + ["reasoning_tokens"] * bool(
            self.request.reasoning_tokens
        )
        listed = f"{', '.join(parts[:-1])} and {parts[-1]}"
        if self.request.examples:
            problem = f"examples: with the schema's {listed}, they take {figure}"
            return InvalidRequestError(f"{problem}{self._no_room}. Send fewer.")
        return InvalidRequestError(f"schema: its {listed} take {figure}{self._no_room}")

    @property
    def _no_room(self) -> str:
        window = self.spec.max_tokens + 1
        return f", which leaves no room for a context in the model's window of {window:,} tokens"

    @cached_property
    def _frame(self) -> ChatFrame:
        """With its control tokens marked as real."""
        frame = self.spec.frame
        if not re.search(r"\w", self.wording.message.partition("{context}")[2] + frame.closing):
            frame = frame._replace(closing=_ANSWER_HEADING, reply=_ANSWER_HEADING)
        if self.request.reasoning_tokens:
            closing = _THINK + frame.closing + _THOUGHT_START
            frame = self.spec.thinking_frame or frame._replace(
                closing=closing, bridge=_ANSWER_HEADING
            )
        return ChatFrame(*map(self.encoder.trust, frame))

    def _write_head(self, shots: Sequence[Shot]) -> tuple[str, str]:
        """All before the context. The second part is the template's and the wording's own text."""
        frame, request = self._frame, self.request
        instructions = join_paragraphs(request.instructions, find_description(request.schema_))
        head, lead = frame.opening + self.wording.write_system(instructions), frame.lead
        for shot in shots:
            for message, reply in self.wording.write_turns(shot):
                head, lead = head + lead + message + frame.reply + reply, frame.follow
        return head, lead + self.wording.message.partition("{context}")[0]

    def _ask(
        self, wording: QuestionWording, head: str, lead: str, after: str, replies: list[str]
    ) -> tuple[Prompt, list[Path], list[Path]]:
        """A question is tokenised as a context is: between fixed texts, and once for all values."""
        closing, texts = wording.closing + self._frame.closing, []
        for question in wording.list_questions():
            texts.append(wording.write_question(question) + closing)
            self._check_question(question, texts[-1])
        prompt = Prompt(self.encoder, head, lead, after, texts, images=self.spec.images)
        paths, num_dropped = encode_branches(self.encoder, closing, replies)
        return prompt, [stem[:-num_dropped] for stem in prompt.paths], paths

    def _check_fits(self, head: str) -> None:
        """Refuse a hopeless schema before the costly step, which is tokenising all its answers."""
        if figure := self._describe_excess(head, self.spec.max_tokens):
            raise self.overflow(figure)

    def _check_question(self, question: Field, text: str) -> None:
        if figure := self._describe_excess(text, self.spec.max_tokens):
            raise field_error(question.name, f"its question takes {figure}{self._no_room}")

    def _describe_excess(self, text: str, max_tokens: int) -> str | None:
        """The text's size, if it has more tokens than this."""
        if (size := len(text.encode())) > max_tokens * self.encoder.max_token_bytes:
            return f"{size:,} bytes"
        if size > max_tokens < (num_tokens := len(self.encoder.encode(text))):
            return f"{num_tokens:,} tokens"
        return None
