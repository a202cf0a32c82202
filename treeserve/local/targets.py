"""The language models that one `LocalClient` may run. It has room for one at a time."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from treeserve.local.target import LocalTarget


class Targets:
    def __init__(self, targets: Sequence[LocalTarget]) -> None:
        """The first answers, unless a request names another."""
        self.first = self._running = targets[0]
        self._by_name = {target.name: target for target in targets}
        self._num_users = 0
        self._entrance, self._is_idle = asyncio.Lock(), asyncio.Event()
        self._is_idle.set()

    def find(self, name: str | None) -> LocalTarget:
        return self._by_name.get(name or "", self.first)

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[LocalTarget]:
        """Another that is running finishes its requests, and then stops."""
        target = self.find(name)
        async with self._entrance:
            if target is not self._running:
                await self._is_idle.wait()
                self._running.close()
                self._running = target
            self._num_users += 1
            self._is_idle.clear()
        try:
            yield target
        finally:
            self._num_users -= 1
            if not self._num_users:
                self._is_idle.set()

    def close(self) -> None:
        self._running.close()
