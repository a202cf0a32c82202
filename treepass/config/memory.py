"""This machine's memory, or its container's if that has less."""

from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def measure_memory() -> int:
    return min([psutil.virtual_memory().total, *_read_limits()])


def measure_free_memory() -> int:
    """A container's own count of its use includes cached files, so its processes are summed."""
    memory = psutil.virtual_memory()
    limits = [limit for limit in _read_limits() if limit < memory.total]
    if not limits:
        return int(memory.available)
    sizes = (own.info["memory_info"] for own in psutil.process_iter(["memory_info"]))
    used = sum(size.rss for size in sizes if size)
    return int(min(memory.available, min(limits) - used))


def _read_limits() -> list[int]:
    limits = []
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return limits
