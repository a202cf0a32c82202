"""All of a task in a model's own format that is the same for every context."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from decision.answers.fields import VariableScores, make_even_scores
from decision.prompt.encoder import Encoder
from decision.prompt.formats import FormatSpec, Rendering
from decision.prompt.tokenize import Prompt
from decision.prompt.tokenizer import TokenizerSpec
from decision.prompt.typed_questions import VerbatimRequest, ask
from decision.prompt.wordings import DEFAULT_VERSION
from decision.prompt.wordings.wording import join_paragraphs
from decision.schema.field import list_cases, list_variables
from decision.schema.order import Order
from decision.schema.parse import field_error, find_description, read_fields
from decision.scoring.marginals import Marginals
from decision.scoring.scores import ContextScores, average_orders
from decision.scoring.states import Reading
from tokentree.query import Fork, Tap, TreeQuery
from tokentree.scorer import Scores
from tokentree.threads import with_checkpoints
from treeserve_client.wire.contexts import write_value
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import FieldTrace, ResultUsage

# About what a format's own words take, and the label of each option.
_FIXED_TOKENS, _TOKENS_PER_OPTION = 64, 4
# Kept free in the window, as those words take more in a small vocabulary.
_SPARE_TOKENS = 256
_OWN_PROMPT = f"Set prompt_version to {DEFAULT_VERSION} for treeserve's own prompt"


class FormatPlan:
    def __init__(
        self,
        request: Task,
        format_: FormatSpec,
        encoder: Encoder,
        spec: TokenizerSpec,
        reading: Reading,
    ) -> None:
        self._num_orders, self._has_scores = request.permutations, reading.needs_scores
        self.fields = read_fields(request)
        self._asked = asked = list_variables(list_cases(self.fields))
        self._check(request, format_)
        self._marginals = Marginals(self.fields, asked)
        places = {field.id: place for place, field in enumerate(asked)}
        self.taps = {key: places[id_] for key, id_ in reading.list_taps(self.fields).items()}
        """By variable and layer, the question at whose end the state is read."""

        instructions = join_paragraphs(request.instructions, find_description(request.schema_))
        self.instructions = instructions if format_.takes_instructions else ""
        preface = "" if format_.takes_instructions else instructions
        orders = [Order(number, request.permutations) for number in range(request.permutations)]
        pairs = [ask(field, order, preface) for order in orders for field in asked]
        self.questions = [question for question, _ in pairs]
        """All fields in the first order of their options, then all in the second, and so on."""
        self._indices = [indices for _, indices in pairs]
        if isinstance(request, VerbatimRequest):
            self._take_verbatim(request, preface)

        self._measure(encoder, spec, format_)

    def count_tokens(self, num_state_tokens: int) -> int:
        """Each question's prompt is tokenised whole, so it counts whole."""
        return len(self.questions) * num_state_tokens + self.size

    def make_query(self, rendering: Rendering) -> TreeQuery:
        pairs = zip(rendering.paths, rendering.labels, strict=True)
        forks = [Fork(path, tuple(chain(*labels))) for path, labels in pairs]
        taps = [Tap(rendering.paths[place], layer) for (_, layer), place in self.taps.items()]
        return TreeQuery(forks if self._has_scores else (), taps)

    def read(
        self, request: Task, rendering: Rendering, scores: Scores, num_truncated: int
    ) -> ContextScores:
        states = scores.states
        usage = ResultUsage(
            context_tokens=len(rendering.context) + scores.num_image_tokens,
            scored_rows=scores.num_rows,
            truncated_tokens=num_truncated if request.truncate else None,
        )
        return ContextScores(
            self._weigh(rendering, scores) if self._has_scores else make_even_scores(self.fields),
            known_answers={},
            usage=usage,
            trace=self._trace(rendering) if request.trace else None,
            states=None if states is None else dict(zip(self.taps, states, strict=True)),
        )

    def _check(self, request: Task, format_: FormatSpec) -> None:
        for key in ("examples", "demonstrations", "reasoning_tokens", "evidence"):
            if getattr(request, key):
                raise InvalidRequestError(
                    f"{key}: the {format_.name} format has no place for it. {_OWN_PROMPT}"
                )
        for field in (field for field in self.fields if field.pointer):
            problem = f"the {format_.name} format has no place for its {field.describe().kind}"
            raise field_error(field.name, f"{problem}. {_OWN_PROMPT}")
        for field in self._asked:
            if len(field.values) > format_.max_options:
                problem = f"has {len(field.values):,} values, and the {format_.name} format takes"
                raise field_error(field.name, f"{problem} {format_.max_options}")

    def _take_verbatim(self, request: VerbatimRequest, preface: str) -> None:
        for place, sent in enumerate(request.questions):
            if preface:
                text = join_paragraphs(preface, write_value(sent.instructions))
                sent = sent._replace(instructions=text)
            if (num_options := len(self._indices[place])) > 1:
                self.questions[place], self._indices[place] = sent, [*range(num_options)]

    def _measure(self, encoder: Encoder, spec: TokenizerSpec, format_: FormatSpec) -> None:
        """Estimates the questions' tokens. Only a replica can write them as they will be."""
        window = spec.max_tokens
        texts = [
            f"{self.instructions} {write_value(q.instructions)} {write_value(q.criteria)}"
            for q in self.questions
        ]
        sizes = []
        for question, text, indices in with_checkpoints(
            zip(self.questions, texts, self._indices, strict=True)
        ):
            size = math.inf if encoder.is_far_longer(text, window) else len(encoder.encode(text))
            size += _FIXED_TOKENS + _TOKENS_PER_OPTION * len(indices)
            if size + _SPARE_TOKENS >= window:
                room = f"room for a context in the model's window of {window + 1:,} tokens"
                raise field_error(question.name, f"its question and instructions leave no {room}")
            sizes.append(int(size))
        self.size = sum(sizes)
        """The tokens of all its questions."""
        self.max_state_tokens = window - _SPARE_TOKENS - max(sizes)
        images = spec.images if format_.takes_images else None
        images = images and replace(images, max_pixels=format_.max_image_pixels)
        self.ruler = Prompt(encoder, "", "a ", " b", [" c"], images=images)
        """Measures contexts, and cuts them to size."""

    def _weigh(self, rendering: Rendering, scores: Scores) -> dict[str, VariableScores]:
        logprobs = iter(scores.logprobs.tolist())
        by_order = defaultdict(list)
        asked = self._asked * self._num_orders
        for field, labels, indices in zip(asked, rendering.labels, self._indices, strict=True):
            by_option = [list(islice(logprobs, len(tokens))) for tokens in labels]
            by_order[field.id].append(_weigh_options(by_option, indices))
        return self._marginals.sum({id_: average_orders(own) for id_, own in by_order.items()})

    def _trace(self, rendering: Rendering) -> dict[str, FieldTrace]:
        parts = zip(self._asked, rendering.paths, rendering.labels, self._indices, strict=True)
        return {
            field.id: FieldTrace(
                prompt_token_ids=[*rendering.context, *path],
                paths={field.keys[n]: labels[place][:1] for place, n in enumerate(indices)},
            )
            for field, path, labels, indices in parts
        }


def _weigh_options(by_option: list[list[float]], indices: Sequence[int]) -> VariableScores:
    if len(indices) == 1:
        return VariableScores([1.0], None, 0)
    best = np.empty(len(indices))
    best[indices] = [max(logprobs) for logprobs in by_option]
    weights = np.exp(best - best.max())
    label_mass = sum(math.exp(logprob) for logprob in chain(*by_option))
    return VariableScores((weights / weights.sum()).tolist(), label_mass, 1)
