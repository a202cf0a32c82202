"""Scores rows with one language model, except those that the cache holds."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any, Self, TypeAlias, get_type_hints

import msgspec

from decision.schema.parse import read_fields
from treeserve.calibration.rows.dataset import RowText
from treeserve.calibration.scoring.cache import ScoreCache, make_key
from treeserve.calibration.scoring.scores import RawAnswer
from treeserve_client.batches import Batcher
from treeserve_client.client import Client
from treeserve_client.cutting import ContextOrError, Outcome
from treeserve_client.identity import pin_weights
from treeserve_client.options import PromptOptions
from treeserve_client.wire.errors import DecisionError, InvalidRequestError, UnavailableError
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import Role, StateShape, TaskDescription

ReadContexts: TypeAlias = Callable[[Iterable[int]], Iterable[tuple[int, ContextOrError]]]
RawOutcome: TypeAlias = RawAnswer | DecisionError

_PROMPT_KEYS = {"schema_", "model", *get_type_hints(PromptOptions)}
_WAKING_S = 600


class Provenance(msgspec.Struct, frozen=True):
    """What a backend says of how it scores a task."""

    weights: dict[str, Any]
    settled: dict[str, Any]
    """The keys that a task may leave open."""
    state_shape: dict[str, Any] | None = None

    @classmethod
    def of(cls, description: TaskDescription, role: Role) -> Self:
        keys = {"model", "prompt_version", "scoring", "demonstrations"}
        shape = description.hidden_states if role == "target" else None
        weights, settled = description.weights[role], description.model_dump(include=keys)
        return cls(weights.model_dump(), settled, shape.model_dump() if shape else None)


class RowScorer:
    """Call `prepare` first. A model in this process starts only if the cache lacks a row."""

    provenance: Provenance
    _fingerprint: str

    def __init__(self, client: Client, task: Task, role: Role, cache: ScoreCache) -> None:
        self._client, self._role, self._cache = client, role, cache
        self.fields = read_fields(task)
        # Without its profile and guarantees, which leave the raw scores as they are.
        inherited = task.inherit_from_profile()
        self._prompt = inherited.model_dump(include=_PROMPT_KEYS, exclude_defaults=True)
        made_with = task.calibration.target.weights.model if task.calibration else ""
        if client.backend.can_choose(made_with):
            self._prompt.setdefault("model", made_with)
        self._layers: Sequence[int] = ()
        self._batcher: Batcher | None = None
        self._is_warm = False
        self._faults: list[str] = []
        """A task without a profile is warned only that the drafter could not answer."""

    @property
    def weights(self) -> Weights:
        return Weights(**self.provenance.weights)

    @property
    def state_shape(self) -> StateShape | None:
        return StateShape(**shape) if (shape := self.provenance.state_shape) else None

    def read_layers(self, layers: Sequence[int]) -> None:
        """From now on, each answer also has the hidden states after these."""
        if [*layers] != [*self._layers]:
            self._layers, self._batcher = layers, None

    async def prepare(self) -> Self:
        """Raises `UnavailableError`, with the cause alone, if there is no drafter to score with."""
        provenance = known = None
        if self._role == "target":
            known = await self._client.backend.find_fingerprint(self._prompt.get("model"))
        if known:
            provenance = self._cache.get(self._make_key(known), Provenance)
        if known and provenance:
            self._fingerprint, self.provenance = known, provenance
        else:
            self._batcher, description = await self._pin()
            self.provenance = Provenance.of(description, self._role)
            told = [self.provenance.weights, description.fingerprints.get(self._role)]
            self._fingerprint = known or json.dumps(told)
        # A profile spells out what its own task left open. Both are to find the same scores.
        self._cache.set(self._make_key(self._fingerprint), self.provenance)
        self._prompt |= self.provenance.settled
        self._cache.set(self._make_key(self._fingerprint), self.provenance)
        return self

    async def score(
        self, texts: Mapping[int, RowText], read: ReadContexts, advance: Callable[[int], object]
    ) -> dict[int, RawOutcome]:
        """`read` gives the contexts of those that the cache lacks. Copies are scored once."""
        setup = self._make_key(self._fingerprint)
        outcomes: dict[int, RawOutcome] = {}
        missing: dict[str, list[int]] = {}
        for n, text in texts.items():
            if isinstance(text, DecisionError):
                outcomes[n] = text
            elif answer := self._recall(key := make_key(setup, text)):
                outcomes[n] = answer
            else:
                missing.setdefault(key, []).append(n)
        advance(len(outcomes))

        def keep(key: str, outcome: RawOutcome) -> None:
            if isinstance(outcome, RawAnswer):
                self._cache.set(key, outcome)
            outcomes.update(dict.fromkeys(missing[key], outcome))
            advance(len(missing[key]))

        if missing:
            keys = {copies[0]: key for key, copies in missing.items()}
            await self._run(((keys[n], context) for n, context in read(keys)), keep)
        return {n: outcomes[n] for n in texts}

    def _recall(self, key: str) -> RawAnswer | None:
        answer = self._cache.get(key, RawAnswer)
        if not (answer and answer.states.keys() >= set(self._layers)):
            return None
        return msgspec.structs.replace(answer, states={n: answer.states[n] for n in self._layers})

    def _make_key(self, fingerprint: str) -> str:
        return make_key(fingerprint, self._role, sorted(self._prompt.items()))

    async def _pin(self) -> tuple[Batcher, TaskDescription]:
        """Starts the model, or waits for a drafter that sleeps."""
        cascade = 0.0 if self._role == "draft" else False
        states = {"hidden_states": [*self._layers]} if self._layers else {}
        task = self._prompt | {"cascade": cascade} | states
        batcher = self._client.make_batcher(task, self._faults.append)
        deadline = time.monotonic() + _WAKING_S
        while self._role not in (description := await batcher.pin()).weights:
            [warning] = description.warnings
            if not warning.endswith("none is up") or time.monotonic() > deadline:
                raise _explain_fault(warning)
            await asyncio.sleep(1)
        return batcher, description

    async def _run(
        self,
        contexts: Iterator[tuple[str, ContextOrError]],
        keep: Callable[[str, RawOutcome], None],
    ) -> None:
        """Each batch is kept as it comes, so an interrupt loses little."""
        if not self._batcher:
            self._batcher, description = await self._pin()
            pin_weights({self._role: self.weights}, description.weights)
        if not self._is_warm:
            # The first row also pays for the prompt's prefix, so it goes alone and is not timed.
            async for batch in self._batcher.run(islice(contexts, 1)):
                for key, outcome in batch:
                    keep(key, self._read(outcome, None))
            self._is_warm = True
        last = time.perf_counter()
        async with aclosing(self._batcher.run(contexts)) as batches:
            async for batch in batches:
                now = time.perf_counter()
                for key, outcome in batch:
                    keep(key, self._read(outcome, (now - last) / len(batch)))
                last = now

    def _read(self, outcome: Outcome, seconds: float | None) -> RawOutcome:
        if isinstance(outcome, DecisionError):
            return outcome
        if outcome.answered_by in (None, self._role):
            return RawAnswer.of(outcome, self.fields, seconds)
        if self._faults:
            raise _explain_fault(self._faults[0])
        return InvalidRequestError("the drafter cannot read the text")


def _explain_fault(warning: str) -> UnavailableError:
    return UnavailableError(warning.partition("The drafter: ")[2] or warning)
