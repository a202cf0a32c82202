"""Scores rows with one language model, except those that the cache holds."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from typing import Any, Self, get_type_hints

import msgspec

from decision.schema.parse import read_fields
from treeserve.calibration.cache import ScoreCache, make_key
from treeserve.calibration.dataset import Dataset
from treeserve.calibration.scores import RawAnswer, Scored
from treeserve.terminal import show_progress, warn
from treeserve_client.backend import Backend
from treeserve_client.batches import Batcher, ContextOrError
from treeserve_client.options import PromptOptions
from treeserve_client.wire.contexts import Context
from treeserve_client.wire.errors import DecisionError, UnavailableError
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import DecisionResponse, Role

_PROMPT_KEYS = sorted({"schema", "model", *get_type_hints(PromptOptions)})
_WAKING_S = 600


class Provenance(msgspec.Struct, frozen=True):
    """What a response says of how it was scored."""

    model: str
    weights: dict[str, Any]
    settled: dict[str, Any]
    """The options that a request may leave open."""

    @classmethod
    def of(cls, response: DecisionResponse, role: Role) -> Self:
        if role not in response.weights:
            raise UnavailableError(response.warnings[0])
        settled = response.model_dump(include={"prompt_version", "scoring", "demonstrations"})
        return cls(response.model, response.weights[role].model_dump(), settled)


class RowScorer:
    """Call `prepare` first. A model in this process starts only if the cache lacks a row."""

    provenance: Provenance
    _fingerprint: str

    def __init__(
        self, request: Mapping[str, Any], role: Role, backend: Backend, cache: ScoreCache
    ) -> None:
        self._prompt = {key: request[key] for key in _PROMPT_KEYS if key in request}
        self._role, self._backend, self._cache = role, backend, cache
        self._fields = read_fields(request)
        self.failures: dict[int, DecisionError] = {}

    @property
    def weights(self) -> Weights:
        return Weights(**self.provenance.weights)

    async def prepare(self) -> None:
        if self._role == "draft":
            await self._wake_drafter()
        self._fingerprint = await self._backend.find_fingerprint(self._request, self._role)
        asked = self._make_key()
        self.provenance = self._cache.get(asked, Provenance) or await self._probe()
        # A profile spells out what its own request left open. Both are to find the same scores.
        self._prompt |= self.provenance.settled
        for key in (asked, self._make_key()):
            self._cache.set(key, self.provenance)

    async def score(self, dataset: Dataset, rows: Iterable[int]) -> Scored:
        """A row that fails is left out, and noted in `failures`."""
        texts = {n: dataset.rows[n].text for n in rows}
        self.failures |= {n: text for n, text in texts.items() if isinstance(text, DecisionError)}
        setup = self._make_key()
        keys = {n: make_key(setup, text) for n, text in texts.items() if n not in self.failures}
        found = {key: self._cache.get(key, RawAnswer) for key in keys.values()}
        if missing := {key: n for n, key in keys.items() if not found[key]}:
            contexts = dataset.read_contexts(missing.values())
            outcomes = await self._run(((keys[n], own) for n, own in contexts), len(missing))
            found |= {key: own for key, own in outcomes.items() if isinstance(own, RawAnswer)}
            for n, key in keys.items():
                if isinstance(outcome := outcomes.get(key), DecisionError):
                    self.failures[n] = outcome
        raw = {n: answer for n, key in keys.items() if (answer := found[key])}
        return Scored(self.weights, {n: own.to_scores(self._fields) for n, own in raw.items()}, raw)

    @property
    def _request(self) -> dict[str, Any]:
        cascade = 0.0 if self._role == "draft" else False
        return self._prompt | {"on_error": "item", "cascade": cascade}

    def _make_key(self) -> str:
        return make_key(self._fingerprint, self._role, sorted(self._prompt.items()))

    async def _run(
        self, contexts: Iterable[tuple[str, ContextOrError]], num_contexts: int
    ) -> dict[str, RawAnswer | DecisionError]:
        """By key. Each batch is kept as it comes, so an interrupt loses little."""
        outcomes: dict[str, RawAnswer | DecisionError] = {}
        await self._probe()  # so that neither a start nor the prefix is timed
        with show_progress() as bar:
            task = bar.add_task(f"Scoring with the {self._role}", total=num_contexts)
            last = time.perf_counter()
            async with aclosing(Batcher(self._send, warn).run(contexts)) as batches:
                async for batch in batches:
                    bar.advance(task, len(batch))
                    seconds, last = (time.perf_counter() - last) / len(batch), time.perf_counter()
                    for key, outcome in batch:
                        if isinstance(outcome, DecisionError):
                            outcomes[key] = outcome
                        elif outcome.answered_by in (None, self._role):
                            outcomes[key] = answer = RawAnswer.of(outcome, self._fields, seconds)
                            self._cache.set(key, answer)
        return outcomes

    async def _send(self, contexts: list[Context]) -> DecisionResponse:
        response = await self._backend.decide(self._request | {"contexts": contexts})
        if Provenance.of(response, self._role).weights != self.provenance.weights:
            raise UnavailableError(f"the {self._role} was replaced while it scored; run this again")
        return response

    async def _probe(self) -> Provenance:
        response = await self._backend.decide(self._request | {"contexts": ["-"]})
        return Provenance.of(response, self._role)

    async def _wake_drafter(self) -> None:
        deadline, request = time.monotonic() + _WAKING_S, self._request | {"contexts": ["-"]}
        while warnings := (await self._backend.decide(request)).warnings:
            if not warnings[0].endswith("none is up") or time.monotonic() > deadline:
                raise UnavailableError(warnings[0])
            await asyncio.sleep(1)
