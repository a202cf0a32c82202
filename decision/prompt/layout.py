"""Where the fields' texts stand: together before the context, or each in a branch after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from decision.errors import InvalidRequestError
from decision.prompt.chat_template import ChatFrame
from decision.prompt.encoder import Encoder
from decision.prompt.tokenize import Prompt, encode_branches
from decision.prompt.wording import Wording
from decision.schema.field import Field, list_variables
from decision.schema.parse import field_error
from tokentree import Path


class Branch(NamedTuple):
    """One variable's tokens after a context: the stem, and then one of the paths."""

    stem: Path
    paths: list[Path]


@dataclass(frozen=True)
class PromptBuilder:
    encoder: Encoder
    frame: ChatFrame
    wording: Wording
    max_tokens: int

    def build_catalogue(
        self, fields: Sequence[Field], instructions: str
    ) -> tuple[Prompt, list[Branch]]:
        catalogue = self.wording.write_catalogue(fields, instructions)
        self._check_fits(catalogue)
        answers = [self.wording.write_answers(variable) for variable in list_variables(fields)]
        frame = self.frame.ask(self.wording.question)
        prompt = Prompt(self.encoder, frame, catalogue, [a for texts in answers for a in texts])
        return prompt, _group([()] * len(answers), prompt.paths, answers)

    def build_questions(
        self, fields: Sequence[Field], instructions: str
    ) -> tuple[Prompt, list[Branch]]:
        """A question is tokenised as a context is: between fixed texts, and once for all values."""
        wording, variables = self.wording, list_variables(fields)
        system = wording.write_system(instructions)
        self._check_fits(system)
        closing = self.encoder.trust(wording.questions.closing + self.frame.closing)
        questions = [wording.write_question(variable) + closing for variable in variables]
        for variable, question in zip(variables, questions, strict=True):
            self._check_fits(question, variable.name)

        frame = self.frame._replace(closing="").ask(wording.questions.context)
        prompt = Prompt(self.encoder, frame, system, questions)
        answers = [wording.write_replies(variable) for variable in variables]
        paths, num_dropped = encode_branches(
            self.encoder, closing, [a for texts in answers for a in texts]
        )
        return prompt, _group([stem[:-num_dropped] for stem in prompt.paths], paths, answers)

    def overflow(self, figure: str, field_name: str | None = None) -> InvalidRequestError:
        cause = (
            f"{figure}, which leaves no room for a context in the model's window of"
            f" {self.max_tokens + 1:,} tokens"
        )
        if field_name:
            return field_error(field_name, f"its question takes {cause}")
        return InvalidRequestError(f"schema: its fields and instructions take {cause}")

    def _check_fits(self, text: str, field_name: str | None = None) -> None:
        """Refuse a hopeless schema before the costly step, which is tokenising all its answers."""
        if (size := len(text.encode())) > self.max_tokens * self.encoder.max_token_bytes:
            raise self.overflow(f"{size:,} bytes", field_name)
        if size > self.max_tokens < (num_tokens := len(self.encoder.encode(text))):
            raise self.overflow(f"{num_tokens:,} tokens", field_name)


def _group(stems: list[Path], paths: list[Path], answers: list[list[str]]) -> list[Branch]:
    remaining = iter(paths)
    pairs = zip(stems, answers, strict=True)
    return [Branch(stem, list(islice(remaining, len(texts)))) for stem, texts in pairs]
