"""glibc's heap, from which PyTorch takes every tensor on a CPU."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MAX_KEPT_BYTES = 256 * 2**20


def release_free_memory() -> None:
    _LIBC.malloc_trim(0)


def reuse_free_memory() -> None:
    """Each layer's large tensors would get new pages, which the kernel must first clear."""
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)
