"""Where the fields' texts stand: together before the context, or each in a branch after it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice
from typing import NamedTuple

from decision.prompt.chat_template import ChatFrame
from decision.prompt.encoder import Encoder
from decision.prompt.tokenize import Prompt, encode_branches
from decision.prompt.tokenizer import TokenizerSpec
from decision.prompt.wordings.questions import QuestionWording
from decision.prompt.wordings.wording import Wording, join_paragraphs
from decision.schema.examples import Shot
from decision.schema.field import Field
from decision.schema.parse import field_error, find_description
from tokentree.scorer import Reasoning
from tokentree.threads import with_checkpoints
from tokentree.tree import Path
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import Task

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
    request: Task

    def build(self, shots: Sequence[Shot]) -> tuple[Prompt, Iterator[Branch]]:
        """With a branch for each of the wording's questions."""
        head, lead = self._write_head(shots)
        self._check_fits(head)
        after = self.wording.message.partition("{context}")[2]
        if isinstance(self.wording, QuestionWording):
            return self._ask(self.wording, head, lead, after)
        questions = with_checkpoints(self.wording.list_questions())
        replies = [self.wording.write_replies(question) for question in questions]
        texts = [text for own in replies for text in own]
        closing, bridge = after + self._frame.closing, self._frame.bridge
        prompt = Prompt(self.encoder, head, lead, closing, texts or ["{"], bridge, self.spec.images)
        remaining = iter(prompt.paths)
        return prompt, (Branch((), list(islice(remaining, len(own)))) for own in replies)

    @property
    def closing(self) -> str:
        """Ends the user's message, and begins the reply."""
        return self._frame.closing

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
        listed = "fields and instructions"
        if self.request.reasoning_tokens:
            listed = "fields, instructions and reasoning_tokens"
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
        """All before the context. The second part is the template's and the wording's own text.

        A head that no window could hold is left unfinished.
        """
        frame, request = self._frame, self.request
        instructions = join_paragraphs(request.instructions, find_description(request.schema_))
        parts, lead = [frame.opening + self.wording.write_system(instructions)], frame.lead
        room = self.spec.max_tokens * self.encoder.max_token_bytes - len(parts[0])
        turns = (turn for shot in shots for turn in self.wording.write_turns(shot))
        for message, reply in with_checkpoints(turns):
            if room < 0:
                break
            parts.append(lead + message + frame.reply + reply)
            room, lead = room - len(parts[-1]), frame.follow
        return "".join(parts), lead + self.wording.message.partition("{context}")[0]

    def _ask(
        self, wording: QuestionWording, head: str, lead: str, after: str
    ) -> tuple[Prompt, Iterator[Branch]]:
        """A question is tokenised as a context is: between fixed texts, and once for all values.

        Its replies wait until its branch is taken, so that a limit can stop them.
        """
        closing, texts = wording.closing + self._frame.closing, []
        questions = wording.list_questions()
        for question in with_checkpoints(questions):
            texts.append(wording.write_question(question) + closing)
            self._check_question(question, texts[-1])
        prompt = Prompt(self.encoder, head, lead, after, texts or [" a"], images=self.spec.images)
        # Many questions have the same replies.
        encode_replies = cache(partial(encode_branches, self.encoder, closing))

        def make_branch(question: Field, stem: Path) -> Branch:
            paths, num_dropped = encode_replies(tuple(wording.write_replies(question)))
            return Branch(stem[:-num_dropped], paths)

        return prompt, map(make_branch, questions, prompt.paths)

    def _check_fits(self, head: str) -> None:
        """Refuse a hopeless schema before the costly step, which is tokenising all its answers."""
        if figure := self._describe_excess(head, self.spec.max_tokens):
            raise self.overflow(figure)

    def _check_question(self, question: Field, text: str) -> None:
        if figure := self._describe_excess(text, self.spec.max_tokens):
            raise field_error(question.name, f"its question takes {figure}{self._no_room}")

    def _describe_excess(self, text: str, max_tokens: int) -> str | None:
        """The text's size, if it has more tokens than this."""
        size = len(text.encode())
        if self.encoder.is_far_longer(text, max_tokens):
            return f"at least {size:,} bytes"
        if size > max_tokens < (num_tokens := len(self.encoder.encode(text))):
            return f"{num_tokens:,} tokens"
        return None
