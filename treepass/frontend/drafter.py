import asyncio
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
from vllm.v1.engine.async_llm import AsyncLLM

from speculative.protocol import Commit, DrafterAddress, DraftRequest, Round, Sampling
from speculative.sockets import connect
from tokentree.log import logger
from treepass.frontend.engine import Engine, has_gpu

_WARM_UP_MS = 600_000
_SAMPLINGS = [Sampling(0, 0), Sampling(0, 0.5), Sampling(0, 0.5, top_k=2, top_p=0.5)]


@dataclass(frozen=True)
class Drafter:
    """The draft loop in an engine's core. Targets talk to it directly, and not through here."""

    llm: AsyncLLM
    address: DrafterAddress | None
    """None if the engine cannot draft. It can still be the first model of a cascade."""

    @classmethod
    async def start(cls, engine: Engine, host: str, runs_ahead: bool) -> Self:
        llm = engine.llm
        if obstacles := ", ".join((await llm.collective_rpc("list_drafter_obstacles"))[0]):
            logger.warning("The draft model makes no drafts with %s.", obstacles)
            return cls(llm, None)
        core: Any = llm.engine_core
        address = pickle.loads(await core.call_utility_async("start_drafting", host, runs_ahead))
        await asyncio.to_thread(_warm_up, address, engine.vocab_size)
        return cls(llm, address)

    async def count_sequences(self) -> int:
        if not self.address:
            return 0
        return int(await self.llm.engine_core.call_utility_async("count_sequences"))


def _warm_up(address: DrafterAddress, vocab_size: int) -> None:
    """Compiles the kernels now, rather than under a target's deadline."""
    with connect(address) as socket:
        socket.sndtimeo = socket.rcvtimeo = _WARM_UP_MS
        for number, round_ in enumerate(_make_warm_up_rounds(vocab_size), 1):
            socket.send_pyobj(replace(round_, number=number))
            while socket.recv_pyobj().number < number:
                pass


def _make_warm_up_rounds(vocab_size: int) -> Iterator[Round]:
    # Triton compiles a kernel anew for a size of 1, and for a multiple of 16.
    for size, sampling in product((1, 2, 16) if has_gpu() else (1,), _SAMPLINGS):
        text = np.zeros(2, np.int32)
        ids = [f"warm-up {index}" for index in range(size)]
        opened = [DraftRequest(id_, text, sampling, 1, vocab_size) for id_ in ids]
        commits = [Commit(id_, len(text), [0], 0) for id_ in ids]
        yield Round(0, [], opened, commits, 1, math.inf, is_patient=True)
        yield Round(0, closed=ids)
