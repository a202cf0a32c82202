"""The batcher, over a function in place of a server."""

import asyncio
import json
import tracemalloc
from contextlib import aclosing
from itertools import count, repeat
from types import SimpleNamespace

import pytest

from treeserve_client import cutting, repeats, retries
from treeserve_client.batches import Batcher
from treeserve_client.wire.contexts import make_image_part
from treeserve_client.wire.errors import (
    DeadlineError,
    DecisionError,
    FatalInputError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from treeserve_client.wire.limits import MAX_BODY_BYTES, MAX_IMAGE_BYTES
from treeserve_client.wire.response import Result, ResultUsage

pytestmark = pytest.mark.usefixtures("no_waits")


class Echo:
    """Answers each context with itself, or with its error in `faults`."""

    def __init__(self, **faults):
        self.faults, self.requests = faults, []

    @property
    def scored(self):
        return [context for request in self.requests for context in request]

    async def decide(self, request):
        self.requests.append(contexts := request["contexts"])
        await asyncio.sleep(0.001 * (len(self.requests) % 3))  # so that replies overtake each other
        return SimpleNamespace(warnings=[], results=[*map(self._reply, contexts)])

    def run(self, contexts):
        return aclosing(Batcher(self, {}, print).run(enumerate(contexts)))

    async def answer(self, contexts):
        async with self.run(contexts) as batches:
            pairs = [pair async for batch in batches for pair in batch]
        assert [number for number, _ in pairs] == [*range(len(pairs))]
        return [outcome for _, outcome in pairs]

    def _reply(self, context):
        if fault := self.faults.get(str(context)):
            return fault.to_response()
        usage = ResultUsage(context_tokens=0, scored_rows=0)
        return Result(decision={"echo": context}, fields={}, usage=usage)


@pytest.mark.parametrize("num_kinds", [1, 3, 20, 700])
async def test_identical_contexts_are_scored_once(num_kinds):
    echo, contexts = Echo(), [{"n": n % num_kinds} for n in range(6000)]
    assert [result.decision["echo"] for result in await echo.answer(contexts)] == contexts
    assert echo.scored == contexts[:num_kinds]


async def test_contexts_that_only_look_alike_are_each_scored():
    echo = Echo()
    contexts = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, '{"a": 1, "b": 2}', {"a": True, "b": 2}, ""]
    await echo.answer(contexts)
    assert len(echo.scored) == len(contexts)


async def test_copies_do_not_share_what_a_caller_may_change():
    first, second, third = await Echo().answer(["a"] * 3)
    first.decision.clear()
    second.decision.clear()
    assert third.decision == {"echo": "a"}


@pytest.mark.parametrize(("kind", "num_tries"), [(InvalidRequestError, 1), (DecisionError, 2)])
async def test_only_a_lasting_fault_is_remembered(kind, num_tries):
    echo = Echo(bad=kind("contexts[0] is bad"))
    first, second, *_, last = await echo.answer(["bad", "bad", *map(str, range(500)), "bad"])
    assert {(type(e), str(e)) for e in (first, second, last)} == {(kind, "the text is bad")}
    assert echo.scored.count("bad") == num_tries


@pytest.mark.parametrize("context", ["a", InvalidRequestError("unreadable")])
async def test_an_endless_run_that_needs_no_model_streams(context):
    numbers = count()
    async with Echo().run(c for c, _ in zip(repeat(context), numbers)) as batches:
        await anext(batches)
    assert next(numbers) <= 4 * cutting.MAX_ENTRIES


async def test_copies_do_not_make_requests_small():
    echo = Echo()
    await echo.answer(str(n // 8) for n in range(16_000))
    assert max(map(len, echo.requests)) == cutting.MAX_ENTRIES // 8


async def test_a_slow_source_does_not_have_to_fill_a_batch(monkeypatch):
    monkeypatch.setattr(cutting, "time", SimpleNamespace(monotonic=count(step=0.6).__next__))
    echo = Echo()
    await echo.answer(map(str, range(20)))
    assert {len(request) for request in echo.requests} == {2}


async def test_memory_is_bounded_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(repeats, "MAX_BYTES", 2**21)
    echo = Echo()
    await echo.answer(["first", *(str(n) if n % 50 else "common" for n in range(12_000)), "first"])
    assert (echo.scored.count("first"), echo.scored.count("common")) == (2, 1)

    memory, reply = repeats.Repeats(), (await echo.decide({"contexts": ["a"]})).results[0]
    tracemalloc.start()
    for n in range(15_000):
        memory.fill(memory.expect(n.to_bytes(32)), reply)
    num_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert num_bytes < 1.25 * repeats.MAX_BYTES


async def test_batches_of_images_fit_in_a_body():
    sizes = [700_000, 2**21, MAX_IMAGE_BYTES, 10, MAX_IMAGE_BYTES - 1, 11, 12]
    echo = Echo()
    await echo.answer([make_image_part(bytes(size))] for size in sizes)
    assert [len(request) for request in echo.requests] == [2, 1, 1, 1, 2]
    assert max(len(json.dumps(request)) for request in echo.requests) < MAX_BODY_BYTES


class Outage(Echo):
    """Every context but the first fails in the requests that `is_down` names by their number."""

    def __init__(self, is_down, kind=UnavailableError):
        super().__init__()
        self.is_down, self.kind = is_down, kind

    def _reply(self, context):
        if context != "0" and self.is_down(len(self.requests)):
            return self.kind("the model failed to start").to_response()
        return super()._reply(context)


@pytest.mark.parametrize("kind", [UnavailableError, OverloadedError, DeadlineError])
async def test_an_outage_is_no_contexts_answer(kind):
    echo, contexts = Outage(lambda number: number < 12, kind), [str(n % 150) for n in range(200)]
    assert [result.decision["echo"] for result in await echo.answer(contexts)] == contexts
    assert echo.scored.count("0") == 1


async def test_an_outage_that_lasts_is_raised():
    echo = Outage(lambda _: True)
    with pytest.raises(UnavailableError, match="failed to start"):
        await echo.answer(["0", "1"])
    assert echo.requests == [["0", "1"], *[["1"]] * retries.MAX_RETRIES]


class Poisoned(Echo):
    """A context that has "poison" in it fails with the three others of its shard."""

    async def decide(self, request):
        response, contexts = await super().decide(request), request["contexts"]
        for start in range(0, len(contexts), 4):
            if "poison" in "".join(shard := contexts[start : start + 4]):
                error = FatalInputError("3 replicas died").to_response()
                response.results[start : start + 4] = [error] * len(shard)
        return response


async def test_only_the_context_that_kills_replicas_fails():
    echo = Poisoned()
    outcomes = await echo.answer(["a", "poison", *"bcdefg"])
    assert [isinstance(own, Result) for own in outcomes] == [True, False, *[True] * 6]
    assert echo.scored.count("poison") == 2


async def test_replicas_that_die_under_every_context_are_an_outage():
    with pytest.raises(UnavailableError, match="every text"):
        await Poisoned().answer(f"poison {n}" for n in range(8))
