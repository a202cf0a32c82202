"""All that a request asks of each context beside the schema's own tree."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Generic, NamedTuple

import numpy as np
from more_itertools import map_reduce

from decision.prompt.tokenize import Prompt, TokenizedContext
from decision.prompt.wordings.spans import write_span_entry
from decision.schema.field import Field, RowChoices, Shortlist, SpanSpec, find_root
from decision.schema.parse import field_error
from decision.schema.pointers import VERSIONS_WITHOUT_POINTERS
from decision.scoring.pointing.asker import Asker, Found, Search
from decision.scoring.pointing.choices import Option, choose_in_row, count_orders, read_options
from decision.scoring.pointing.evidence import find_evidence, locate_spans
from decision.scoring.pointing.passages import list_passages
from decision.scoring.pointing.shortlists import ValueIndex, choose_in_family
from decision.scoring.pointing.spans import DEFAULT_WORDS, SpanFindings, SpanSearch, answer_span
from decision.scoring.trie import Floats
from tokentree.query import Fork
from treeserve_client.wire.contexts import Context, ContextError
from treeserve_client.wire.errors import quote
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import Evidence, FieldAnswer

# Estimates, for sizing shards and keeping room in the window.
_QUESTION_TOKENS, _TOKENS_PER_WORD, _TOKENS_PER_OPTION = 48, 4, 12
_CHAINS_PER_SPAN = 3
# Searching so many embeddings takes about a millisecond.
_MAX_QUICK_VALUES = 16_384
# Part of prompt version 4.
_SPAN_QUESTION_TOKENS, _MAX_FOREIGN_SHARE = 24, 0.1


class RowInput(NamedTuple):
    """One context, read for its own questions."""

    shown: Context
    """Without its choices, which the model reads in an order of ours."""
    options: Mapping[str, list[Option]]
    """By key."""
    num_tokens: int
    """About what its own branches take."""
    vector: np.ndarray | None = None


class Pointers:
    """A plan's fields whose values come from each context."""

    def __init__(
        self, request: Task, fields: Sequence[Field], prompt: Prompt, closing: str
    ) -> None:
        self.fields = [field for field in fields if field.pointer]
        self.index = ValueIndex(fields)
        self._prompt, self._closing = prompt, closing
        self._has_catalogue = request.layout == "catalogue"
        spans = [field.pointer for field in fields if isinstance(field.pointer, SpanSpec)]
        self._num_spans = len(spans)
        self._has_other_questions = bool(request.evidence) or self._num_spans < len(self.fields)
        shortlisted = (field for field in fields if isinstance(field.pointer, Shortlist))
        self._families = list(map_reduce(shortlisted, find_root).values())
        self._keys = {f.pointer.key for f in fields if isinstance(f.pointer, RowChoices)}
        has_slow_spans = any(span.pattern or span.is_list for span in spans)
        self.has_slow_searches = has_slow_spans or self.index.num_values > _MAX_QUICK_VALUES
        """Whether even a short context may take long."""
        depths = [_estimate_depth(field) for field in self.fields]
        self.depth = max(depths, default=_QUESTION_TOKENS)
        self._num_tokens = sum(depths) * _CHAINS_PER_SPAN

    def read(self, context: Context, max_tokens: int) -> RowInput:
        """Raises `ContextError`."""
        options = {key: read_options(context, key) for key in self._keys}
        num_tokens, encoder = self._num_tokens, self._prompt.encoder
        for key, own in options.items():
            text = " ".join(f"{option.key} {option.note}" for option in own)
            if (
                encoder.is_far_longer(text, max_tokens)
                or (size := len(encoder.encode(text))) > max_tokens
            ):
                raise ContextError(f"has more under {quote(key)} than fits the model's window")
            num_tokens += 2 * size * count_orders(own)
        if isinstance(context, dict):
            context = {key: value for key, value in context.items() if key not in options}
        for source in (f.pointer.source for f in self.fields if isinstance(f.pointer, SpanSpec)):
            if source is not None and not (isinstance(context, dict) and source in context):
                raise ContextError(f"must be a record with the key {quote(source)}")
        return RowInput(context, options, num_tokens)

    def make_asker(self, context: TokenizedContext) -> Asker:
        has_questions = self._has_other_questions or self._asks_for_spans(context)
        return Asker(self._prompt, context, self._closing, has_questions)

    def _asks_for_spans(self, context: TokenizedContext) -> bool:
        """Asked after the text, a model sees better that a span is missing, and translates less.

        The catalogue alone asks only where the questions would cost more than the context does.
        """
        is_cheap = _SPAN_QUESTION_TOKENS * (self._num_spans - 1) <= len(context.tokens)
        return is_cheap or not self._has_catalogue or _is_unlike_english(context.text)

    def search(
        self, asker: Asker, row: RowInput, num_evidence: int
    ) -> "Searches[Mapping[str, FieldAnswer]]":
        searches = [choose_in_family(asker, own, self.index, row.vector) for own in self._families]
        passages = list_passages(row.shown)
        asks_for_spans = self._asks_for_spans(asker.context)
        search_for = cache(lambda span: SpanSearch(asker, span, passages))
        for field in self.fields:
            if isinstance(field.pointer, SpanSpec):
                question = write_span_entry(field) if asks_for_spans else ""
                search = search_for(field.pointer).find(asker.begin(question, field.name))
                searches.append(_find_span(search, field, num_evidence))
            elif isinstance(field.pointer, RowChoices):
                searches.append(_choose(asker, field, row.options[field.pointer.key]))
        return Searches(searches)


class Searches(Generic[Found]):
    """Runs several side by side, so that they share each pass."""

    def __init__(self, searches: Sequence[Search[Found]]) -> None:
        self.found: list[Found] = []
        """Of those that have ended."""
        self._waiting: dict[Search[Found], list[Fork]] = {}
        for search in searches:
            self._advance(search, None)

    @property
    def forks(self) -> list[Fork]:
        return [fork for forks in self._waiting.values() for fork in forks]

    def record(self, logprobs: Floats) -> None:
        waiting, self._waiting = self._waiting, {}
        for search, forks in waiting.items():
            num_reads = sum(len(fork.choices) for fork in forks)
            self._advance(search, logprobs[:num_reads])
            logprobs = logprobs[num_reads:]

    def _advance(self, search: Search[Found], logprobs: Floats | None) -> None:
        try:
            self._waiting[search] = next(search) if logprobs is None else search.send(logprobs)
        except StopIteration as end:
            self.found.append(end.value)


def check_pointing(request: Task, fields: Sequence[Field]) -> None:
    """Raises `InvalidRequestError` for keys that cannot go with an answer that points."""
    for field in (field for field in fields if field.pointer):
        obstacles = {
            f"prompt_version {request.prompt_version}": request.prompt_version
            in VERSIONS_WITHOUT_POINTERS,
            "reasoning_tokens": request.reasoning_tokens,
            "cascade": request.is_cascade,
            "truncate, but with chunk_tokens": request.truncate
            and isinstance(field.pointer, SpanSpec),
        }
        if obstacle := next((name for name, applies in obstacles.items() if applies), None):
            raise field_error(field.name, f"its {field.describe().kind} cannot go with {obstacle}")


def search_evidence(
    asker: Asker, row: RowInput, answered: Sequence[tuple[Field, FieldAnswer]], count: int
) -> Searches[Mapping[str, list[Evidence]]]:
    passages = list_passages(row.shown)

    def search(field: Field, answer: FieldAnswer) -> Search[Mapping[str, list[Evidence]]]:
        return {field.name: (yield from find_evidence(asker, field, answer, passages, count))}

    return Searches([search(*pair) for pair in answered])


def _find_span(
    search: Search[SpanFindings], field: Field, num_evidence: int
) -> Search[Mapping[str, FieldAnswer]]:
    assert isinstance(field.pointer, SpanSpec)
    found = yield from search
    answer = answer_span(field.pointer, found)
    if num_evidence:
        evidence = locate_spans(found.candidates, num_evidence) if answer.value else []
        answer = answer.model_copy(update={"evidence": evidence})
    return {field.name: answer}


def _choose(asker: Asker, field: Field, options: list[Option]) -> Search[Mapping[str, FieldAnswer]]:
    return {field.name: (yield from choose_in_row(asker, field, options))}


def _is_unlike_english(text: str) -> bool:
    letters = [*filter(str.isalpha, text)]
    return sum(not letter.isascii() for letter in letters) > _MAX_FOREIGN_SHARE * len(letters)


def _estimate_depth(field: Field) -> int:
    if isinstance(field.pointer, SpanSpec):
        return _QUESTION_TOKENS + _TOKENS_PER_WORD * (field.pointer.max_words or DEFAULT_WORDS)
    size = field.pointer.size if isinstance(field.pointer, Shortlist) else 0
    return _QUESTION_TOKENS + _TOKENS_PER_OPTION * size
