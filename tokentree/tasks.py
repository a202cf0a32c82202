import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Returned = TypeVar("Returned")


async def map_concurrently(
    function: Callable[[Item], Awaitable[Returned]], items: Sequence[Item], limit: int
) -> list[Returned]:
    """Results in order, `limit` at a time. The first failure cancels the rest and is raised."""
    if len(items) == 1:
        return [await function(items[0])]
    results: dict[int, Returned] = {}
    pending = iter(enumerate(items))

    async def work() -> None:
        for index, item in pending:
            results[index] = await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(limit, len(items))):
                group.create_task(work())
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [results[index] for index in range(len(items))]
