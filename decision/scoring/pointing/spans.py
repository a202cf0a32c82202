"""Finds the piece of a context that answers a field.

The first pass weighs how the quote begins. The second reads on from the likeliest beginnings, and
weighs ending the quote at each word.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from decision.schema.field import SpanSpec
from decision.scoring.pointing.asker import (
    Asker,
    OwnBranch,
    Replies,
    Search,
    Weighed,
    weigh,
    write_json,
)
from decision.scoring.pointing.passages import Passage, Stretch
from decision.scoring.pointing.quotes import Head, list_heads, list_matches
from decision.scoring.trie import Floats
from tokentree.tree import Path
from treeserve_client.wire.limits import MAX_SPAN_WORDS, MAX_VALUES
from treeserve_client.wire.response import FieldAnswer

DEFAULT_WORDS, _DEFAULT_LIST_WORDS = 12, 5
# Beginnings that are read on from. One that is far behind the likeliest answer cannot win.
_MAX_READ, _MAX_READ_FOR_LIST, _MIN_SHARE = 3, 16, 0.15
_MAX_REPORTED = 8
# Each may follow each.
_MAX_LISTED_MATCHES = 64


class Quote(NamedTuple):
    stretch: Stretch
    probability: float


class SpanFindings(NamedTuple):
    candidates: list[Quote]
    """Likeliest first."""
    nothing: float
    """The probability of null, or of an empty list."""
    label_mass: float | None = None
    num_nodes: int = 0


class SpanSearch:
    """In one context. Fields with equal specs share one, so their quotes are tokenised once."""

    def __init__(self, asker: Asker, span: SpanSpec, passages: Sequence[Passage]) -> None:
        self._asker, self._span = asker, span
        self._passages = [own for own in passages if span.source in (None, own.source)]
        self._max_words = span.max_words or (_DEFAULT_LIST_WORDS if span.is_list else DEFAULT_WORDS)
        self._quote = '["' if span.is_list else '"'
        # A reply may end there, or go on to another member.
        self._endings = ['"]', '",'] if span.is_list else ['"}', '",']
        self._nothing = ["[]"] if span.is_list else ["null"] if span.is_nullable else []

    def find(self, stem: Path) -> Search[SpanFindings]:
        """`stem` asks for the field."""
        if self._span.pattern:
            if not self._matches:
                return SpanFindings([], 1)
            return (yield from self._weigh_spans(stem, [self._matches], [1], self._nothing))
        if not self._beginnings:
            return SpanFindings([], 1)

        replies, groups = self._beginnings
        [first] = yield from weigh([OwnBranch(stem, replies)])
        # A model that would rather write other words than the text's has found nothing there.
        chances = (first.masses if self._nothing else first.probabilities)[: len(groups)]
        nothing = max(0.0, 1 - float(chances.sum())) if self._nothing else 0.0
        read = self._choose_beginnings(chances, nothing)
        heads = [groups[index] for index in read]
        spans = [self._list_spans(own, with_overruns=True) for own in heads]
        found = yield from self._weigh_spans(stem, spans, chances[read].tolist(), [])
        allowed = {span.text for own in heads for span in self._list_spans(own)}
        candidates = [own for own in found.candidates if own.stretch.text in allowed]
        num_nodes = first.num_nodes + found.num_nodes
        return SpanFindings(candidates, nothing, first.label_mass, num_nodes)

    @cached_property
    def _matches(self) -> list[Stretch]:
        span = self._span
        assert span.pattern
        limit = _MAX_LISTED_MATCHES if span.is_list else MAX_VALUES
        return list_matches(self._passages, span.pattern, span.max_words or MAX_SPAN_WORDS, limit)

    @cached_property
    def _beginnings(self) -> tuple[Replies, list[list[Head]]] | None:
        """Each path is cut where it leaves the common heads. Heads that then agree are a group."""
        if not (heads := list_heads(self._passages, self._max_words)):
            return None
        ended = [(head, end) for head in heads for end in self._endings[: 1 + head.is_closed]]
        replies = [self._write(head.stretch.text) + ending for head, ending in ended]
        opening, *paths = self._asker.spell([self._quote, *replies, *self._nothing])
        paths, nothing = paths[: len(ended)], paths[len(ended) :]
        by_head = [(head, path) for (head, _), path in zip(ended, paths, strict=True)]
        common = [path for head, path in by_head if head.is_closed]
        trunks = [opening, *(path[:-1] for path in [*nothing, *common])]
        trunk = {path[:length] for path in trunks for length in range(1, len(path) + 1)}

        groups: dict[Path, list[Head]] = defaultdict(list)
        for head, path in by_head:
            groups[_cut(path, trunk)].append(head)
        return Replies([*groups, *nothing]), list(groups.values())

    def _choose_beginnings(self, chances: Floats, nothing: float) -> list[int]:
        likeliest: list[int] = np.argsort(-chances, kind="stable").tolist()
        if self._span.is_list:
            return likeliest[:_MAX_READ_FOR_LIST]
        least = _MIN_SHARE * max(nothing, chances.max())
        return [index for index in likeliest[:_MAX_READ] if chances[index] >= least]

    def _write(self, text: str) -> str:
        return self._quote + write_json(text)[1:-1]

    def _list_spans(self, heads: list[Head], with_overruns: bool = False) -> list[Stretch]:
        """The first place of each text."""
        spans = [span for head in heads for span in head.list_spans(self._max_words)]
        if with_overruns:
            spans += (span for head in heads for span in head.list_overruns(self._max_words))
        return list({span.text: span for span in reversed(spans)}.values())

    def _spell_spans(self, spans: Sequence[Stretch], nothing: Sequence[str]) -> Replies:
        """With a path for each span and ending, and then for `nothing`."""
        quoted = (self._write(span.text) for span in spans)
        replies = [start + ending for start in quoted for ending in self._endings]
        return Replies(self._asker.spell([*replies, *nothing]))

    def _weigh_spans(
        self, stem: Path, groups: list[list[Stretch]], chances: list[float], nothing: list[str]
    ) -> Search[SpanFindings]:
        """`chances` are those of the groups."""
        spans = [span for group in groups for span in group]
        if not spans:
            return SpanFindings([], 0)
        replies = [self._spell_spans(group, nothing) for group in groups]
        # A list's spans are all one group if they match a pattern.
        followers = [[span] for span in spans] if self._span.pattern else groups
        sequels = [self._spell_next(s, followers) for s in spans] if self._span.is_list else []
        weighed = yield from weigh([OwnBranch(stem, own) for own in [*replies, *sequels]])

        pairs = zip(groups, chances, weighed, strict=False)
        by_ending = [chance * own.probabilities[: 2 * len(group)] for group, chance, own in pairs]
        alone, followed = np.concatenate(by_ending).reshape(-1, 2).T
        totals = alone + followed
        if sequels:
            totals = _follow_list(followers, totals, followed, weighed[len(groups) :])
        merged: dict[str, Quote] = {}
        for span, total in zip(spans, totals.tolist(), strict=True):
            stretch, earlier = merged.get(span.text, (span, 0))
            merged[span.text] = Quote(stretch, min(1.0, earlier + total))
        return SpanFindings(
            sorted(merged.values(), key=lambda own: -own.probability),
            float(weighed[0].probabilities[-1]) if nothing else 0,
            weighed[0].label_mass,
            sum(own.num_nodes for own in weighed),
        )

    def _spell_next(self, span: Stretch, groups: list[list[Stretch]]) -> Replies:
        """Which group follows it in a list. Each group's shortest span stands for it."""
        heads = dict.fromkeys(map(_find_shortest, groups))
        return Replies(self._asker.spell([write_json([span.text, head]) for head in heads]))


def _cut(path: Path, trunk: set[Path]) -> Path:
    return next((path[:n] for n in range(1, len(path)) if path[:n] not in trunk), path)


def _follow_list(
    groups: list[list[Stretch]], opening: Floats, followed: Floats, sequels: Sequence[Weighed]
) -> Floats:
    """The chance that each span is in the list, if that goes in the text's order.

    A span opens the list, or follows an earlier one. Only that one is shown to the model.
    """
    spans, sizes = [span for group in groups for span in group], list(map(len, groups))
    owners = np.repeat(np.arange(len(groups)), sizes)
    heads = list(map(_find_shortest, groups))
    replies = [[*dict.fromkeys(heads)].index(head) for head in heads]
    shares = opening / np.bincount(owners, opening)[owners].clip(1e-300)
    going_on, reached = followed / opening.clip(1e-300), opening.copy()
    order = sorted(range(len(spans)), key=lambda n: _locate(spans[n]))
    for place, index in enumerate(order):
        later = [n for n in order[place:] if not spans[n].overlaps(spans[index])]
        nexts = sequels[index].probabilities[replies][owners[later]] * shares[later]
        reached[later] += reached[index] * going_on[index] * nexts
    return reached


def _find_shortest(spans: Sequence[Stretch]) -> str:
    return min((span.text for span in spans), key=len)


def _locate(stretch: Stretch) -> tuple[str, int]:
    return str(stretch.passage.source).zfill(9), stretch.start


def answer_span(span: SpanSpec, found: SpanFindings) -> FieldAnswer:
    chances = {own.stretch.text: own.probability for own in found.candidates[:_MAX_REPORTED]}
    chances |= {"null": found.nothing} if span.is_nullable else {}
    blank = FieldAnswer(
        value=None,
        probability=found.nothing,
        probabilities=chances,
        scored_nodes=found.num_nodes,
        tree=bool(span.pattern),
        label_mass=found.label_mass,
    )
    if span.is_list:
        return list_spans(blank, found.candidates)
    if not found.candidates or found.candidates[0].probability <= found.nothing:
        return blank
    (passage, start, end), probability = best = found.candidates[0]
    place = {"start": start, "end": end, "source": passage.source}
    return blank.model_copy(update={"value": best.stretch.text, "probability": probability} | place)


def list_spans(blank: FieldAnswer, candidates: Sequence[Quote]) -> FieldAnswer:
    """The likely ones that do not overlap, in the text's order. The likeliest come first."""
    kept: list[Quote] = []
    for candidate in candidates:
        if not any(candidate.stretch.overlaps(own.stretch) for own in kept):
            kept.append(candidate)
    chosen = [own.stretch for own in kept if own.probability > 0.5]
    chosen.sort(key=_locate)
    sources = [own.passage.source for own in chosen]
    return blank.model_copy(
        update={
            "value": [own.text for own in chosen],
            "probability": float(np.prod([max(p, 1 - p) for _, p in kept])),
            "probabilities": {own.stretch.text: own.probability for own in kept},
            "start": [own.start for own in chosen],
            "end": [own.end for own in chosen],
            "source": sources if sources and None not in sources else None,
        }
    )
