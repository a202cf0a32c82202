"""Imports vLLM for an engine's core while its replica still does. This file imports no vLLM."""

import multiprocessing
from multiprocessing import forkserver

_CORE_MODULES = ["vllm.v1.engine.core", "treepass.frontend.launch"]
_has_head_start = False


def start_importing() -> None:
    """Only for a process that is ours alone, as it has just one fork server."""
    global _has_head_start
    multiprocessing.set_forkserver_preload(_CORE_MODULES)
    forkserver.ensure_running()
    _has_head_start = True


def has_head_start() -> bool:
    return _has_head_start
