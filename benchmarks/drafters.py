"""A real drafter whose acceptance can be lowered, and whose passes can be timed."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import nnls
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from benchmarks.stand_in import Costs
from deployments.config import AppConfig
from speculative.drafter.sequence import DraftBranch
from speculative.protocol import Commit, DrafterAddress, DraftRequest, Round, Sampling
from speculative.sockets import connect
from treepass.config.build import EngineFeatures
from treepass.drafter.model import EngineModel
from treepass.frontend.drafter import Drafter
from treepass.frontend.engine import Engine

_DEPTHS, _NUM_ROUNDS = (1, 2, 4), 12


class FlatLogits:
    """Added to a worker."""

    get_model: Callable[[], torch.nn.Module]

    def flatten_logits(self) -> None:
        """Two models then sample by their shared noise alone, and always agree."""
        for module in self.get_model().modules():
            if isinstance(module, LogitsProcessor):
                module.scale = 0.0


class DrafterProbes(FlatLogits):
    """Added to the drafter's worker, which with one rank runs in the draft loop's process."""

    def spoil(self, acceptance: float) -> None:
        """Within the drafter, so that it has to rewind and draft again, as after a real miss."""
        stock = self.__dict__.setdefault("stock_extend", DraftBranch.extend)

        def extend(branch: DraftBranch, tokens: list[int], *args: Any) -> None:
            stock(branch, [token ^ (random.random() >= acceptance) for token in tokens], *args)

        DraftBranch.extend = extend if acceptance < 1 else stock

    def start_timing(self) -> None:
        self.calls: dict[str, list[list[float]]] = {}
        self._time("roll_out", lambda branches, depth, *_: [len(branches), depth])
        self._time("keep_chain", lambda *_: [])
        self._time("count_free_rows", lambda _, num_rows: [num_rows])

    def _time(self, name: str, describe: Callable[..., list[float]]) -> None:
        stock, calls = getattr(EngineModel, name), self.calls.setdefault(name, [])

        def timed(model: EngineModel, *args: Any) -> Any:
            started = time.perf_counter()
            result = stock(model, *args)
            calls.append([time.perf_counter() - started, *describe(*args, result)])
            return result

        setattr(EngineModel, name, timed)

    def get_calls(self) -> dict[str, list[list[float]]]:
        return self.calls


@dataclass(frozen=True)
class RealDrafter:
    engine: Engine
    address: DrafterAddress

    @classmethod
    async def start(cls, config: AppConfig, runs_ahead: bool, stack: ExitStack) -> Self:
        assert config.draft
        args = config.draft.engine_args | {
            "worker_extension_cls": "benchmarks.drafters.DrafterProbes"
        }
        features = EngineFeatures(is_drafter=True)
        engine = await Engine.start(config.draft.model, args, features=features)
        stack.callback(engine.shutdown)
        address = (await Drafter.start(engine, "127.0.0.1", runs_ahead)).address
        assert address
        return cls(engine, address)

    async def flatten_logits(self) -> None:
        await self.engine.llm.collective_rpc("flatten_logits")

    async def spoil(self, acceptance: float) -> None:
        """Lets each guess through with this chance."""
        await self.engine.llm.collective_rpc("spoil", args=(acceptance,))

    async def measure_costs(self, max_streams: int, text_len: int) -> Costs:
        """With the device to itself. The first turn compiles whatever a batch size needs."""
        counts = sorted({1, math.isqrt(max_streams), max_streams})
        await asyncio.to_thread(self._ask_for_drafts, counts, text_len, 2)
        await self.engine.llm.collective_rpc("start_timing")
        await asyncio.to_thread(self._ask_for_drafts, counts, text_len, _NUM_ROUNDS)
        [calls] = await self.engine.llm.collective_rpc("get_calls")
        seconds, rows, depths = np.array(calls["roll_out"]).T
        factors, _ = nnls(np.stack([np.ones_like(rows), rows, depths, depths * rows], 1), seconds)
        commit_s = fmean(call[0] for call in calls["keep_chain"])
        free_rows = min(call[1] for call in calls["count_free_rows"])
        return Costs(*factors.tolist(), commit_s, free_rows)

    def _ask_for_drafts(self, counts: Sequence[int], text_len: int, num_rounds: int) -> None:
        """As a target whose steps end in any of the outcomes that were offered, or in another."""
        vocab_size = self.engine.vocab_size
        with connect(self.address) as socket:
            for count in counts:
                ids = [f"timed {index}" for index in range(count)]
                texts = np.random.default_rng(0).integers(vocab_size, size=(count, text_len))
                opened = [
                    DraftRequest(id_, text, Sampling(0), max(_DEPTHS), vocab_size)
                    for id_, text in zip(ids, texts, strict=True)
                ]
                commits = [Commit(id_, text_len, [], 0) for id_ in ids]
                for number, depth in enumerate(_DEPTHS * num_rounds, 1):
                    socket.send_pyobj(Round(number, [], opened, commits, depth, math.inf, 0, True))
                    while not (offers := socket.recv_pyobj().offers):
                        pass
                    opened, commits = [], []
                    for id_, offer in offers.items():
                        chain = random.choice([*offer.chains, [0]])
                        num_left = min(depth, len(chain) // 2)
                        tokens = chain[: len(chain) - num_left]
                        commits.append(Commit(id_, offer.text_len, tokens, num_left))
                socket.send_pyobj(Round(0, closed=ids))
                socket.recv_pyobj()
