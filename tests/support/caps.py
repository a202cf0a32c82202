"""Runs work that was once unbounded in a child process, under a cap on memory and time."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import psutil


def run_capped(function, *args, megabytes=300, cpu_seconds=20):
    """Gives the result, or raises the error. Past a cap, that is a `MemoryError` or a broken pool.

    Memory counts from what the child has as it starts. CPU time does not grow on a busy machine.
    """
    context = multiprocessing.get_context("fork")
    limits = function, args, megabytes, cpu_seconds
    with ProcessPoolExecutor(1, context, _prepare, limits) as pool:
        return pool.submit(_run).result()


def _prepare(function, args, megabytes, cpu_seconds):
    # A forked child inherits these, so they need not be pickled.
    global _work
    _work = function, args
    num_bytes = psutil.Process().memory_info().data + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (num_bytes, num_bytes))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))


def _run():
    function, args = _work
    return function(*args)
