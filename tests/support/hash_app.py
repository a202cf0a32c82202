"""The real application on real Serve, with the hash scorer in place of vLLM.

Its replicas start in a second or two, and tests can steer them. A model is a folder from
`HashModel.create`. A context or a chat that holds one of these words gets special treatment:

    HOLD   waits for as long as the model is `holding`
    CRASH  kills its engine

The model `STILLBORN` fails to start, in the way that vLLM's engine core does.
"""

import asyncio
import json
import os
import pickle
import sys
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
from tokenizers import Tokenizer

from deployments import app
from deployments.http import bodies
from deployments.replicas.draft import DraftReplica
from deployments.replicas.target import TargetReplica
from speculative.protocol import DraftRequest, Sampling, SequenceState
from speculative.target.drafters import Drafters
from speculative.target.sequence import DraftedSequence, Speculation
from tests.support.hashes import HashScorer
from tests.support.scripted import ScriptedModel, following, serving
from tokentree.scorer import NO_ATTACHMENTS
from tokentree.tree import count_shared
from treeserve_client.wire.profile import Weights

CORE_FAILURE = "Engine core initialization failed"


@dataclass(frozen=True)
class HashModel:
    path: str

    @classmethod
    def create(cls, folder, tokenizer_spec):
        (folder / "tokenizer.pickle").write_bytes(pickle.dumps(tokenizer_spec))
        return cls(str(folder))

    @property
    def is_holding(self):
        return Path(self.path, "hold").exists()

    @contextmanager
    def holding(self):
        Path(self.path, "hold").touch()
        try:
            yield
        finally:
            Path(self.path, "hold").unlink()


class HashEngine(HashScorer):
    """Also its own scorer."""

    step_tokens, step_s, dtype, adapters = 2048, None, "hash", {}
    state_shape = format = None

    def __init__(self, model):
        super().__init__()
        self.model, self.scorer, self.is_dead, self.num_scored = HashModel(model), self, False, 0
        self.weights = Weights(model="hash", revision="1")
        self.tokenizer_spec = pickle.loads(Path(model, "tokenizer.pickle").read_bytes())
        self.load = SimpleNamespace(num_running=0, cache_use=0)
        self._tokenizer = Tokenizer.from_str(self.tokenizer_spec.tokenizer_json)
        self._cache, self.pools = {}, defaultdict(Drafters)

    @classmethod
    async def start(cls, model, *_, **__):
        if model == "STILLBORN":
            print(
                "(EngineCore pid=1) ERROR [core.py:1] ValueError: no room for the cache", flush=True
            )
            raise RuntimeError(f"{CORE_FAILURE}. See root cause above.")
        return cls(model)

    async def score(self, context, query, prefix_len=0, attachments=NO_ATTACHMENTS):
        await self.step(self._tokenizer.decode(context))
        scores = await super().score(context, query, attachments=attachments)
        self.calls.clear()
        self.num_scored += 1
        key = attachments.cache_salt, tuple(context[:32])
        earlier, self._cache[key] = self._cache.get(key, []), context
        return replace(scores, num_cached_tokens=count_shared(earlier, context))

    async def add_drafter(self, pool, address):
        return self.pools[pool].add(address).is_up

    async def step(self, text):
        self.is_dead |= "CRASH" in text
        self.load.num_running += 1
        try:
            await asyncio.sleep(0.005)
            while "HOLD" in text and self.model.is_holding and not self.is_dead:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        finally:
            self.load.num_running -= 1
        if self.is_dead:
            raise RuntimeError("the engine is dead")

    def shutdown(self):
        pass


class HashGenerator:
    """Streams digits. Like a rank, it opens each chat on a drafter, over the real sockets."""

    def __init__(self, engine, *_):
        self._engine = engine

    async def generate(self, generation, options, pool):
        request = DraftRequest(uuid.uuid4().hex, np.zeros(2), Sampling(0), 1, 512)
        sequence = DraftedSequence(request, Speculation(options, pool), 2, 4096)
        drafters = self._engine.pools[pool]
        drafting = asyncio.create_task(self._keep_open(sequence, drafters))
        try:
            for number in range(length := generation.body["max_completion_tokens"]):
                await self._engine.step(str(generation.body))
                await asyncio.sleep(0.02)
                choice = {
                    "index": 0,
                    "delta": {"content": str(number % 10)},
                    "finish_reason": "length" if number == length - 1 else None,
                }
                was_drafted = sequence.state is SequenceState.READY
                yield json.dumps({"choices": [choice], "was_drafted": was_drafted})
        finally:
            drafting.cancel()
            drafters.release(sequence)
            for link in drafters.links:
                link.send()

    async def _keep_open(self, sequence, drafters):
        while True:
            drafters.poll()
            drafters.open(sequence)
            for link in drafters.links:
                link.send()
            await asyncio.sleep(0.02)


class HashDrafter:
    def __init__(self):
        self._serving = serving(ScriptedModel(following([])))
        self._loop = self._serving.__enter__()
        self.address = self._loop.address

    @classmethod
    async def start(cls, engine, host, runs_ahead):
        return cls()

    async def count_sequences(self):
        return len(self._loop)


def _replace_vllm():
    """Replicas import these modules in their constructors."""
    sys.modules |= {
        "treepass.config.build": Mock(),
        "treepass.frontend.engine": Mock(Engine=HashEngine),
        "treepass.frontend.openai_api": Mock(Generator=HashGenerator),
        "treepass.frontend.drafter": Mock(Drafter=HashDrafter),
    }


class HashTarget(TargetReplica):
    async def __init__(self, *arguments):
        _replace_vllm()
        await super().__init__(*arguments)

    async def count_scored(self):
        return self._engine.load.num_running, self._engine.num_scored

    async def find_pid_if_busy(self):
        return os.getpid() if self._engine.load.num_running else 0


class HashDraft(DraftReplica):
    async def __init__(self, *arguments):
        _replace_vllm()
        await super().__init__(*arguments)


class HashIngress(app.Ingress):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        bodies._MAX_SILENCE_S = 4

    async def occupy_threads(self):
        """Until the model stops holding, as the heaviest requests would."""
        model, loop = HashModel(self._config.target.model), asyncio.get_running_loop()

        def wait():
            while model.is_holding:
                time.sleep(0.05)

        for _ in range(64):
            loop.run_in_executor(None, wait)


def build_app(args):
    with patch.multiple(app, TargetReplica=HashTarget, DraftReplica=HashDraft, Ingress=HashIngress):
        return app.build_app(args)


def build_component(args):
    with patch.multiple(app, TargetReplica=HashTarget, DraftReplica=HashDraft):
        return app.build_component(args)
