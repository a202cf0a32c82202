"""The draft replicas, as a target sees them. Serve finds and wakes them, and carries no drafts."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.cluster.autoscaling import Peak
from deployments.cluster.transport import over_grpc
from speculative.protocol import DrafterAddress
from tokentree.log import logger

_PERIOD_S = 1.0


class DraftPool:
    """While there are generations, it keeps giving the engine the address of a random drafter."""

    NAME = "draft"

    def __init__(
        self,
        draft: DeploymentHandle[Any],
        add_drafter: Callable[[str, DrafterAddress], Awaitable[object]],
    ) -> None:
        self._locate, self._add_drafter = over_grpc(draft).locate, add_drafter
        self._users = Peak()
        self._search: asyncio.Task[None] | None = None

    @contextmanager
    def use(self) -> Iterator[None]:
        with self._users.add(1):
            if not self._search or self._search.done():
                self._search = asyncio.create_task(self._find_drafters())
            yield

    async def _find_drafters(self) -> None:
        is_failing = False
        while self._users.take():
            try:
                # With no replica up, this call is what wakes one.
                if address := await self._locate.remote():
                    await self._add_drafter(self.NAME, address)
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning("No drafter answers (%s).", type(error).__name__)
                is_failing = True
            await asyncio.sleep(_PERIOD_S)
