"""Finds the piece of a context that answers a field.

The first pass weighs how the quote begins. The second reads on from the likeliest beginnings, and
weighs ending the quote at each word.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decision.prompt.wordings.spans import write_span_entry
from decision.schema.field import Field, SpanSpec
from decision.scoring.pointing.asker import (
    Asker,
    ReplyTree,
    Search,
    Weighed,
    open_member,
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
    def __init__(self, asker: Asker, field: Field, is_in_catalogue: bool) -> None:
        assert isinstance(field.pointer, SpanSpec)
        self._asker, self._span, self._name = asker, field.pointer, field.name
        self._question = "" if is_in_catalogue else write_span_entry(field)
        is_list = self._span.is_list
        self._max_words = self._span.max_words or (
            _DEFAULT_LIST_WORDS if is_list else DEFAULT_WORDS
        )
        self._quote = '": ["' if is_list else '": "'
        # A reply may end there, or go on to another member.
        self._endings = ['"]', '",'] if is_list else ['"}', '",']
        self._nothing = ['": []'] if is_list else ['": null'] if self._span.is_nullable else []

    def find(self, passages: Sequence[Passage]) -> Search[SpanFindings]:
        span = self._span
        if span.pattern:
            limit = _MAX_LISTED_MATCHES if span.is_list else MAX_VALUES
            matches = list_matches(passages, span.pattern, span.max_words or MAX_SPAN_WORDS, limit)
            if not matches:
                return SpanFindings([], 1)
            return (yield from self._weigh_spans([matches], [1], self._nothing))
        if not (heads := list_heads(passages, self._max_words)):
            return SpanFindings([], 1)

        reply, groups = self._ask_for_heads(heads)
        [first] = yield from weigh([reply])
        # A model that would rather write other words than the text's has found nothing there.
        chances = (first.masses if self._nothing else first.probabilities)[: len(groups)]
        nothing = max(0.0, 1 - float(chances.sum())) if self._nothing else 0.0
        read = np.argsort(-chances, kind="stable")[
            : _MAX_READ_FOR_LIST if span.is_list else _MAX_READ
        ]
        if not span.is_list:
            read = read[chances[read] >= _MIN_SHARE * max(nothing, chances.max())]
        spans = [self._list_spans(groups[index]) for index in read]
        found = yield from self._weigh_spans(spans, chances[read].tolist(), [])
        num_nodes = first.num_nodes + found.num_nodes
        allowed = {
            s.text for n in read for head in groups[n] for s in head.list_spans(self._max_words)
        }
        candidates = [own for own in found.candidates if own.stretch.text in allowed]
        return SpanFindings(candidates, nothing, first.label_mass, num_nodes)

    def _ask(self, texts: Sequence[str], others: Sequence[str]) -> ReplyTree:
        """With a path for each text and ending, and then for each of the others."""
        quoted = (self._quote + write_json(text)[1:-1] for text in texts)
        replies = [start + ending for start in quoted for ending in self._endings]
        return self._asker.ask(self._question, open_member(self._name), [*replies, *others])

    def _ask_for_heads(self, heads: list[Head]) -> tuple[ReplyTree, list[list[Head]]]:
        """Each path is cut where it leaves the common heads. Heads that then agree are a group."""
        texts = [head.stretch.text for head in heads]
        stem, paths = self._ask(texts, [*self._nothing, self._quote])
        *paths, opening = paths
        by_head = [paths[2 * n : 2 * n + 2] for n in range(len(heads))]
        nothing = paths[2 * len(heads) :]
        common = [own for head, own in zip(heads, by_head, strict=True) if head.is_closed]
        trunks = [opening, *(path[:-1] for own in [nothing, *common] for path in own)]
        trunk = {path[:length] for path in trunks for length in range(1, len(path) + 1)}

        groups: dict[Path, list[Head]] = defaultdict(list)
        for head, own in zip(heads, by_head, strict=True):
            for path in dict.fromkeys(_cut(path, trunk) for path in own[: 1 + head.is_closed]):
                groups[path].append(head)
        return ReplyTree(stem, [*groups, *nothing]), list(groups.values())

    def _list_spans(self, heads: list[Head]) -> list[Stretch]:
        """The first place of each text, with the overruns."""
        spans = [span for head in heads for span in head.list_spans(self._max_words)]
        spans += (span for head in heads for span in head.list_overruns(self._max_words))
        return list({span.text: span for span in reversed(spans)}.values())

    def _weigh_spans(
        self, groups: list[list[Stretch]], chances: list[float], nothing: list[str]
    ) -> Search[SpanFindings]:
        """`chances` are those of the groups."""
        spans = [span for group in groups for span in group]
        if not spans:
            return SpanFindings([], 0)
        replies = [self._ask([span.text for span in group], nothing) for group in groups]
        # A list's spans are all one group if they match a pattern.
        followers = [[span] for span in spans] if self._span.pattern else groups
        sequels = [self._ask_for_next(s, followers) for s in spans] if self._span.is_list else []
        weighed = yield from weigh([*replies, *sequels])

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

    def _ask_for_next(self, span: Stretch, groups: list[list[Stretch]]) -> ReplyTree:
        """Which group follows it in a list. Each group's shortest span stands for it."""
        heads = dict.fromkeys(map(_find_shortest, groups))
        replies = [f'": [{write_json(span.text)}, {write_json(head)}]' for head in heads]
        return self._asker.ask(self._question, open_member(self._name), replies)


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
