"""A job whose contexts may be longer than the model's window.

It scores every piece of a context. For each field, it then scores the short windows of the pieces
that had most to say, and takes its answer from the best of those. Both are asked in the question
layout, in which a model tells a piece that answers from one that does not far more clearly.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Self, TypeAlias

import numpy as np
from more_itertools import chunked

from decision.calibration.compatibility import check_setup
from decision.documents import combining
from decision.documents.combining import PieceScores
from decision.documents.pieces import Document, Piece
from decision.job import Cost, Job
from decision.schema.field import Field, RowChoices, SpanSpec, list_variables
from decision.scoring.executor import QueueSlot
from decision.scoring.plan import count_returned_values
from decision.scoring.scores import ContextScores
from decision.scoring.states import Reading
from decision.scoring_job import ScoringJob
from tokentree.threads import run_in_thread, with_checkpoints
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.limits import MAX_FIELDS, Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import FieldAnswer, Result, ResultUsage

StartPart: TypeAlias = Callable[[DecisionRequest], Awaitable[ScoringJob]]

_WINDOW_TOKENS = 320
# Of each field's pieces, so many are read again, unless they are far behind the best.
_MAX_REREAD, _MIN_SHARE = 2, 0.1
# Only so many are held as tokens.
_PIECES_AT_ONCE = 256
# Sizes of pieces are estimates.
_ROOM_USED = 0.9
_PLAIN_KEYS = dict.fromkeys(["chunk_tokens", "calibration", "coverage", "max_error"])
_PIECE_KEYS = {"layout": "question", "demonstrations": False}


class DocumentJob(Job):
    def __init__(
        self, start: StartPart, whole: ScoringJob, empty: ScoringJob, request: DecisionRequest
    ) -> None:
        """`whole` is the job for uncut contexts, and `empty` for pieces, both without a profile."""
        model, fields = empty.model, empty.fields
        check_setup(request, fields)
        reading = Reading.of(request, model.state_shape)
        settled = {
            key: getattr(whole.request, key)
            for key in ("prompt_version", "scoring", "demonstrations", "model")
        }
        request = request.model_copy(update=settled)
        super().__init__(request, fields, "target", model.name, model.weights, model.id)
        self._start, self._whole, self._empty = start, whole, empty
        self._layers = sorted({*reading.returned_layers, *(n for _, n in reading.head_layers)})
        self._variables = [*list_variables(fields), *(field for field in fields if field.pointer)]
        if len(self._variables) > MAX_FIELDS:
            raise InvalidRequestError(
                f"chunk_tokens: the schema has {len(self._variables):,} fields and labels of lists;"
                f" the limit is {MAX_FIELDS}"
            )
        self._pieces: dict[int, list[Piece]] = {}
        self._cost, self._limits = Cost(), Limits()

    @classmethod
    async def start(cls, start: StartPart, request: DecisionRequest) -> Self:
        plain = request.inherit_from_profile().model_copy(update=_PLAIN_KEYS | {"cascade": False})
        plain = plain.model_copy(update={"contexts": [], "on_error": "item"})
        whole, empty = await start(plain), await start(plain.model_copy(update=_PIECE_KEYS))
        return await run_in_thread(cls, start, whole, empty, request)

    async def prepare(self, limits: Limits, slot: QueueSlot | None = None) -> None:
        """Cuts the contexts."""
        request = self.request
        await run_in_thread(self._cut_all, limits)
        limits.check_returned_values(
            len(self._pieces) * count_returned_values(self.fields, request)
        )
        self._limits, self._prepared = limits, time.perf_counter()
        if slot:
            slot.resize(sum(piece.num_tokens for own in self._pieces.values() for piece in own))

    async def score(self, slot: QueueSlot | None = None) -> None:
        waiting = {index: self._pieces[index] for index in self._unanswered}
        pieces = await self._read({i: own for i, own in waiting.items() if own[1:]}, self._empty)
        windows = await self._read({i: self._narrow(own) for i, own in pieces.items()}, self._empty)
        pieces |= await self._read(
            {i: own for i, own in waiting.items() if not own[1:]}, self._whole
        )
        wanted = []
        for index in self._unanswered:
            scores, sources = self._combine(pieces[index], windows.get(index))
            self._answer(index, scores)
            if isinstance(result := self._results[index], Result) and self.request.evidence:
                wanted += [
                    (index, piece, {name: result.fields[name]}) for name, piece in sources.items()
                ]
        for some in chunked(wanted, _PIECES_AT_ONCE):
            await self._find_evidence(some)

    def _cut_all(self, limits: Limits) -> None:
        asked = self.request.chunk_tokens
        room = int(_ROOM_USED * min(own.max_context_tokens for own in (self._whole, self._empty)))
        size = min(asked, room) if isinstance(asked, int) else room
        kept = {f.pointer.key for f in self.fields if isinstance(f.pointer, RowChoices)}
        encoder, num_tokens = self._empty.model.compiler.encoder, 0
        for index in with_checkpoints(self._unanswered):
            try:
                context = self.request.contexts[index]
                document = Document.read(context, encoder, min(size, _WINDOW_TOKENS) // 2, kept)
                self._pieces[index] = pieces = document.cut(size)
                num_tokens += sum(own.num_tokens + self._empty.num_rows for own in pieces)
            except ContextError as error:
                self._fail(index, InvalidRequestError(f"contexts[{index}] {error}"))
            limits.check_scored_tokens(self.request.permutations * num_tokens)

    async def _read(
        self, by_context: dict[int, list[Piece]], kind: ScoringJob
    ) -> dict[int, list[PieceScores]]:
        """A context fails with any of its pieces."""
        readings: dict[int, list[PieceScores]] = {index: [] for index in by_context}
        numbered = ((index, piece) for index, own in by_context.items() for piece in own)
        for some in chunked(numbered, _PIECES_AT_ONCE):
            job = await self._start_part([piece for _, piece in some], kind)
            for (index, piece), outcome in zip(some, await job.score_only(), strict=True):
                if isinstance(outcome, DecisionError):
                    self._fail_with(index, outcome)
                else:
                    readings[index].append(PieceScores(piece, outcome))
            self._cost = max(self._cost, job.measure_cost())
        return {index: own for index, own in readings.items() if index not in self._results}

    async def _start_part(self, pieces: Sequence[Piece], kind: ScoringJob) -> ScoringJob:
        keys = {"contexts": [piece.write() for piece in pieces], "hidden_states": self._layers}
        job = await self._start(kind.request.model_copy(update=keys))
        await job.prepare(self._limits)
        return job

    def _narrow(self, readings: list[PieceScores]) -> list[Piece]:
        """The windows of the pieces that have most to say for some field."""
        chosen: dict[Piece, None] = {}
        for variable in filter(self._needs_window, self._variables):
            support = self._make_measure(variable, readings)
            best = sorted(readings, key=support, reverse=True)[:_MAX_REREAD]
            chosen |= {
                own.piece: None for own in best if support(own) >= _MIN_SHARE * support(best[0])
            }
        return [window for piece in chosen for window in piece.cut(_WINDOW_TOKENS)]

    def _needs_window(self, variable: Field) -> bool:
        if isinstance(variable.pointer, SpanSpec) and variable.pointer.is_list:
            return False
        return combining.choose_rule(variable) != "mean" or bool(
            self.request.evidence or self._layers
        )

    def _make_measure(
        self, variable: Field, pieces: list[PieceScores]
    ) -> Callable[[PieceScores], float]:
        wanted = None
        if combining.choose_rule(variable) == "mean":
            wanted = int(np.argmax(combining.average(variable, pieces).probabilities))
        return partial(combining.measure_support, variable, wanted=wanted)

    def _combine(
        self, pieces: list[PieceScores], windows: list[PieceScores] | None
    ) -> tuple[ContextScores, dict[str, Piece]]:
        """Also gives, by field, the piece in which to look for its evidence."""
        if windows is None:
            return pieces[0].scores, {field.name: pieces[0].piece for field in self.fields}
        usages = [own.scores.usage for own in pieces + windows]
        usage = ResultUsage(
            context_tokens=sum(own.context_tokens for own in usages),
            scored_rows=sum(own.scored_rows for own in usages),
        )
        scores, supports = ContextScores({}, {}, usage, None), []
        found_states: dict[tuple[str, int], np.ndarray] = {}
        for variable in self._variables:
            support = self._make_measure(variable, pieces)
            best = max(windows or pieces, key=support)
            supports.append((support(best), variable.name, best.piece))
            found_states |= {
                k: s for k, s in (best.scores.states or {}).items() if k[0] == variable.id
            }
            luck = combining.measure_luck(variable, pieces + windows)
            if isinstance(variable.pointer, SpanSpec) and variable.pointer.is_list:
                joined = combining.join_lists(variable, pieces, self.request.evidence)
                scores.known_answers[variable.name] = joined
            elif variable.pointer:
                scores.known_answers[variable.name] = combining.place_answer(variable, best, luck)
            elif combining.choose_rule(variable) == "mean":
                scores.by_variable[variable.id] = combining.average(variable, pieces)
            else:
                own = best.scores.by_variable[variable.id]
                scores.by_variable[variable.id] = combining.discount(variable, own, luck)
        sources = {name: piece for _, name, piece in sorted(supports, key=lambda own: own[0])}
        return scores._replace(states=found_states or None), sources

    async def _find_evidence(self, wanted: list[tuple[int, Piece, dict[str, FieldAnswer]]]) -> None:
        job = await self._start_part([piece for _, piece, _ in wanted], self._whole)
        found = await job.find_evidence({n: answers for n, (*_, answers) in enumerate(wanted)})
        for number, (index, piece, _) in enumerate(wanted):
            if isinstance(own := found[number], DecisionError):
                self._fail_with(index, own)
            else:
                placed = {name: combining.place_evidence(e, piece) for name, e in own.items()}
                self._add_evidence(index, placed)

    def _fail_with(self, index: int, error: DecisionError) -> None:
        """The error of a piece names its place in a job of pieces."""
        message = error.message
        if message.startswith("contexts["):
            message = f"contexts[{index}]{message.partition(']')[2]}"
        self._fail(index, DecisionError.of(error.code, message))

    def measure_cost(self) -> Cost:
        return self._cost
