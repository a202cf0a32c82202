"""A target's side of the protocol, a round at a time, for texts that the test chooses."""

import asyncio
import math
from contextlib import contextmanager
from dataclasses import replace
from uuid import uuid4

import numpy as np

from speculative.protocol import Commit, DraftRequest, Round, Sampling
from speculative.sockets import connect
from tests.support.engines import call_worker
from tests.support.generation import TREE, Pair, completion, count_drafts, verify
from tests.support.generation import tokens as list_tokens
from tests.support.models import VOCAB_SIZE
from tests.support.scripted import ScriptedModel, following, serving

GREEDY = Sampling(0, temperature=0)


class Caller:
    def __init__(self, socket):
        self.socket, self.texts, self._number = socket, {}, 0
        self._next = Round(0)
        socket.sndtimeo = socket.rcvtimeo = 120_000

    def open(self, text, sampling=GREEDY, **keys):
        id_ = uuid4().hex
        self.texts[id_] = list(text)
        request = DraftRequest(id_, np.array(text, np.int32), sampling, 8, VOCAB_SIZE, **keys)
        self._next.opened.append(request)
        return id_

    def close(self, id_):
        del self.texts[id_]
        self._next.closed.append(id_)

    def commit(self, id_, tokens=(), num_verifying=0):
        self._next.commits.append(Commit(id_, len(self.texts[id_]), list(tokens), num_verifying))
        self.texts[id_] += tokens

    def ask(self, **keys):
        round_, self._next, self._number = self._next, Round(0), self._number + 1
        defaults = {"depth": 4, "budget_s": math.inf, "is_patient": True}
        self.socket.send_pyobj(replace(round_, number=self._number, **defaults | keys))
        while (reply := self.socket.recv_pyobj()).number < self._number:
            pass
        return reply

    async def get_offers(self, **keys):
        return (await asyncio.to_thread(self.ask, **keys)).offers


@contextmanager
def calling(address):
    with connect(address) as socket:
        caller = Caller(socket)
        try:
            yield caller
        finally:
            for id_ in list(caller.texts):
                caller.close(id_)
            caller.ask()


async def assert_drafts_follow(model, drafter, prompts, tolerance=1e-4):
    """Every chain that is offered is the model's greedy text, whatever was committed before."""
    num_corrections = 0
    with calling(drafter.address) as caller:
        outcomes = {caller.open(prompt): [] for prompt in prompts}
        for number in range(6):
            for id_, tokens in outcomes.items():
                caller.commit(id_, tokens, num_verifying=2 if number % 2 else 0)
            offers = await caller.get_offers(depth=3)
            for index, (id_, text) in enumerate(caller.texts.items()):
                chain, *corrections = offers[id_].chains
                assert len(chain) >= 3
                for tokens in (chain, *corrections):
                    fork = next((n + 1 for n, t in enumerate(tokens) if t != chain[n]), 0)
                    for n in range(fork, len(tokens)):
                        logprobs = model.next_logprobs(text + tokens[:n])[:VOCAB_SIZE]
                        assert logprobs[tokens[n]] > logprobs.max() - tolerance
                num_corrections += len(corrections)
                # All of it, a rejection, a foreseen correction, and more than was drafted.
                kinds = [chain[:3], [chain[0], 9], offers[id_].chains[-1][:3], [*chain[:3], 7, 8]]
                outcomes[id_] = kinds[(index + number) % len(kinds)]
    assert bool(num_corrections) == drafter.address.runs_ahead


async def assert_generates_and_verifies(engine, model, prompt):
    """With drafts that go wrong in places. A tree has the right token as an alternative there."""
    text = list(prompt)
    for _ in range(20):
        text.append(int(model.next_logprobs(text).argmax()))
    truth = text[len(prompt) :]

    mistakes = {len(prompt) + n for n in (3, 4, 11)}
    pair = Pair(engine, tool_parser=None)
    with serving(ScriptedModel(following(text, mistakes=mistakes))) as loop:
        await pair.connect(loop.address)
        response = await pair.generate(
            completion(prompt=prompt, temperature=0, max_tokens=20), TREE
        )
    assert list_tokens(response) == truth
    assert min(count_drafts(response)) > 0
    await call_worker(engine, "record_starts")
    paths = [[truth[0], truth[1] ^ 1], truth[:4]]
    verdict = await verify(engine, prompt_token_ids=prompt, paths=paths, temperature=0)
    assert (verdict.token_ids, verdict.best_path) == (truth[:5], 1)
    assert len(await call_worker(engine, "recorded_starts")) == 1
