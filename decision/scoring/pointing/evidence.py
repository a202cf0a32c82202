"""The sentences of a context that support an answer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from decision.prompt.wordings.wording import bracket, describe
from decision.schema.field import Field
from decision.scoring.pointing.asker import Asker, Search, weigh, write_json
from decision.scoring.pointing.passages import Passage, Stretch, find_sentences
from decision.scoring.pointing.spans import Quote
from treeserve_client.wire.response import Evidence, FieldAnswer

# Only the tokens that tell sentences apart are read. Those that agree for longer count as one.
_MAX_HEAD_CHARACTERS = 100
_MAX_VALUE_CHARACTERS = 200
_QUESTION = "Which sentence of the text shows that? Copy it whole."


def find_evidence(
    asker: Asker, field: Field, answer: FieldAnswer, passages: Sequence[Passage], count: int
) -> Search[list[Evidence]]:
    """The model is told the answer, and weighs how a quote of its reason would begin."""
    by_head = defaultdict(list)
    for sentence in (own for passage in passages for own in find_sentences(passage)):
        by_head[sentence.text[:_MAX_HEAD_CHARACTERS]].append(sentence)
    if not by_head:
        return []
    subject = write_json(field.name) + bracket(field.question or describe(field))
    value = write_json(answer.value)[:_MAX_VALUE_CHARACTERS]
    question = f"The answer for {subject} is {value}. {_QUESTION}"
    [weighed] = yield from weigh([asker.ask(question, "sentence", [*by_head])])
    pairs = zip(by_head.values(), weighed.probabilities.tolist(), strict=True)
    return _list_best({own: chance / len(same) for same, chance in pairs for own in same}, count)


def locate_spans(candidates: Sequence[Quote], count: int) -> list[Evidence]:
    """A span's evidence needs no pass: it is the sentences in which the likely spans begin."""
    chances = {}
    for passage in dict.fromkeys(own.stretch.passage for own in candidates):
        own = [
            (stretch.start, chance) for stretch, chance in candidates if stretch.passage is passage
        ]
        for sentence in find_sentences(passage):
            if total := sum(p for start, p in own if sentence.start <= start < sentence.end):
                chances[sentence] = min(1.0, total)
    return _list_best(chances, count)


def _list_best(chances: Mapping[Stretch, float], count: int) -> list[Evidence]:
    return [
        Evidence(
            text=own.text,
            start=own.start,
            end=own.end,
            source=own.passage.source,
            probability=chances[own],
        )
        for own in sorted(chances, key=lambda own: -chances[own])[:count]
    ]
