"""A job whose contexts may be longer than the model's window.

It screens every piece of a context, and then the short windows of each field's best pieces. Both
are asked in the question layout, which ranks them far better. That layout often says no too
readily, so each field's best windows are also asked just as a short context is.
"""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, TypeAlias

from more_itertools import chunked

from decision.calibration.compatibility import check_setup
from decision.documents.combining import PieceScores, choose_rule, place_evidence
from decision.documents.pieces import Document, Piece
from decision.documents.trail import Trail, is_gathered
from decision.job import Cost, Job
from decision.schema.field import Field, RowChoices, find_root, list_variables
from decision.schema.screening import Screening
from decision.scoring.executor import QueueSlot
from decision.scoring.plan import count_returned_values
from decision.scoring.states import Reading
from decision.scoring_job import ScoringJob
from tokentree.tasks import map_concurrently
from tokentree.threads import run_in_thread, with_checkpoints
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.limits import MAX_FIELDS, Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import FieldAnswer, Result

StartPart: TypeAlias = Callable[[DecisionRequest], Awaitable[ScoringJob]]

_WINDOW_TOKENS = 320
# Models lose track in longer pieces, and each field's best ones are read twice.
_AUTO_PIECE_TOKENS = 2048
# Only so many are held as tokens.
_PIECES_AT_ONCE, _SCREENINGS_AT_ONCE = 256, 8
# Sizes of pieces are estimates.
_ROOM_USED = 0.9
_PLAIN_KEYS = dict.fromkeys(["chunk_tokens", "calibration", "coverage", "max_error"])
_SCREENING_KEYS: dict[str, Any] = {
    "layout": "question",
    "demonstrations": False,
    "hidden_states": [],
}


class DocumentJob(Job):
    def __init__(
        self, start: StartPart, whole: ScoringJob, screen: ScoringJob, request: DecisionRequest
    ) -> None:
        """`whole` is a job for uncut contexts, and `screen` for pieces. Neither has a profile."""
        model, fields = whole.model, whole.fields
        check_setup(request, fields)
        reading = Reading.of(request, model.state_shape)
        settled = {
            key: getattr(whole.request, key)
            for key in ("prompt_version", "scoring", "demonstrations", "model")
        }
        request = request.model_copy(update=settled)
        super().__init__(request, fields, "target", model.name, model.weights, model.id)
        self._start, self._whole, self._screen = start, whole, screen
        layers = sorted({*reading.returned_layers, *(n for _, n in reading.head_layers)})
        self._asking = whole.request.model_copy(update={"hidden_states": layers})
        self._variables = [*list_variables(fields), *(field for field in fields if field.pointer)]
        if len(self._variables) > MAX_FIELDS:
            raise InvalidRequestError(
                f"chunk_tokens: the schema has {len(self._variables):,} fields and labels of lists;"
                f" the limit is {MAX_FIELDS}"
            )
        self._followed = list(filter(self._needs_window, self._variables))
        self._pieces: dict[int, list[Piece]] = {}
        self._cost, self._limits = Cost(), Limits()

    @classmethod
    async def start(cls, start: StartPart, request: DecisionRequest) -> Self:
        plain = request.inherit_from_profile().model_copy(update=_PLAIN_KEYS | {"cascade": False})
        # Pieces are compared by all their probabilities, so no field is greedy.
        plain = plain.model_copy(update={"contexts": [], "on_error": "item", "mode": "tree"})
        screening = Screening.model_construct(**dict(plain) | _SCREENING_KEYS)
        return await run_in_thread(cls, start, await start(plain), await start(screening), request)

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
        trails = await self._follow({index: own for index, own in waiting.items() if own[1:]})
        finalists = {index: own for index, own in waiting.items() if not own[1:]}
        for index, trail in trails.items():
            windows = (own for variable in self._followed for own in trail.choose_windows(variable))
            finalists[index] = [*dict.fromkeys(windows)]
        readings = await self._read(finalists, self._asking)

        wanted = []
        for index in self._unanswered:
            if index in trails:
                trails[index].finalists = readings[index]
                scores, sources = trails[index].combine(
                    self._variables, self._followed, self.request.evidence
                )
            else:
                [(piece, scores)] = readings[index]
                sources = {field.name: piece for field in self.fields}
            self._answer(index, scores)
            if isinstance(result := self._results[index], Result) and self.request.evidence:
                wanted += [
                    (index, piece, {name: result.fields[name]}) for name, piece in sources.items()
                ]
        for some in chunked(wanted, _PIECES_AT_ONCE):
            await self._find_evidence(some)

    async def _follow(self, by_context: dict[int, list[Piece]]) -> dict[int, Trail]:
        """Screens their pieces and windows."""
        screening = self._screen.request
        trails = {i: Trail(own) for i, own in (await self._read(by_context, screening)).items()}
        by_roots: dict[frozenset[str], dict[int, list[Piece]]] = defaultdict(dict)
        roots = {field.name: find_root(field) for field in self.fields}
        for index, trail in trails.items():
            for piece, variables in trail.choose_pieces(self._followed).items():
                asking = by_roots[frozenset(roots[variable.name] for variable in variables)]
                asking.setdefault(index, []).extend(piece.list_windows(_WINDOW_TOKENS))

        async def read_windows(roots: frozenset[str]) -> None:
            request = screening.model_copy(update={"roots": roots})
            for index, windows in (await self._read(by_roots[roots], request)).items():
                trails[index].windows += windows

        await map_concurrently(read_windows, [*by_roots], _SCREENINGS_AT_ONCE)
        return {index: own for index, own in trails.items() if index not in self._results}

    def _cut_all(self, limits: Limits) -> None:
        asked = self.request.chunk_tokens
        room = int(_ROOM_USED * min(own.max_context_tokens for own in (self._whole, self._screen)))
        size = min(asked, room) if isinstance(asked, int) else room
        kept = {f.pointer.key for f in self.fields if isinstance(f.pointer, RowChoices)}
        encoder, num_tokens = self._screen.model.compiler.encoder, 0
        for index in with_checkpoints(self._unanswered):
            try:
                context = self.request.contexts[index]
                document = Document.read(context, encoder, min(size, _WINDOW_TOKENS) // 2, kept)
                is_capped = asked == "auto" and document.num_tokens > size
                most = max(_AUTO_PIECE_TOKENS, 2 * document.num_repeated_tokens)
                self._pieces[index] = pieces = document.cut(min(size, most) if is_capped else size)
                num_tokens += sum(own.num_tokens + self._screen.num_rows for own in pieces)
            except ContextError as error:
                self._fail(index, InvalidRequestError(f"contexts[{index}] {error}"))
            limits.check_scored_tokens(self.request.permutations * num_tokens)

    async def _read(
        self, by_context: dict[int, list[Piece]], request: DecisionRequest
    ) -> dict[int, list[PieceScores]]:
        """A context fails with any of its pieces."""
        readings: dict[int, list[PieceScores]] = {index: [] for index in by_context}
        numbered = ((index, piece) for index, own in by_context.items() for piece in own)
        for some in chunked(numbered, _PIECES_AT_ONCE):
            job = await self._start_part([piece for _, piece in some], request)
            for (index, piece), outcome in zip(some, await job.score_only(), strict=True):
                if isinstance(outcome, DecisionError):
                    self._fail_with(index, outcome)
                else:
                    readings[index].append(PieceScores(piece, outcome))
            self._cost = max(self._cost, job.measure_cost())
        return {index: own for index, own in readings.items() if index not in self._results}

    async def _start_part(self, pieces: Sequence[Piece], request: DecisionRequest) -> ScoringJob:
        contexts = [piece.write() for piece in pieces]
        job = await self._start(request.model_copy(update={"contexts": contexts}))
        await job.prepare(self._limits)
        return job

    def _needs_window(self, variable: Field) -> bool:
        is_placed = bool(self.request.evidence or self._asking.hidden_states)
        return not is_gathered(variable) and (choose_rule(variable) != "mean" or is_placed)

    async def _find_evidence(self, wanted: list[tuple[int, Piece, dict[str, FieldAnswer]]]) -> None:
        job = await self._start_part([piece for _, piece, _ in wanted], self._whole.request)
        found = await job.find_evidence({n: answers for n, (*_, answers) in enumerate(wanted)})
        for number, (index, piece, _) in enumerate(wanted):
            if isinstance(own := found[number], DecisionError):
                self._fail_with(index, own)
            else:
                placed = {name: place_evidence(e, piece) for name, e in own.items()}
                self._add_evidence(index, placed)

    def _fail_with(self, index: int, error: DecisionError) -> None:
        """The error of a piece names its place in a job of pieces."""
        message = error.message
        if message.startswith("contexts["):
            message = f"contexts[{index}]{message.partition(']')[2]}"
        self._fail(index, DecisionError.of(error.code, message))

    def measure_cost(self) -> Cost:
        return self._cost
