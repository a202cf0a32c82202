"""The environment variables that an engine's processes inherit."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from treepass import CPU_ENVIRONMENT
from treepass.config.cards import measure_cards

CPU_CORE_ENVIRONMENT = CPU_ENVIRONMENT | {"TRITON_INTERPRET": "1"}
"""What a core on the CPUs must inherit."""


def choose_device(device: str | None) -> None:
    """Imports vLLM for "cpu", "gpu" or whichever there is, and sets what the next core needs.

    vLLM keeps its first device until the process ends.
    """
    has_chosen = "vllm.platforms" in sys.modules
    if device == "cpu" and not has_chosen:
        os.environ.update(CPU_ENVIRONMENT)
    from vllm.platforms import current_platform

    chosen = "cpu" if current_platform.is_cpu() else "gpu"
    has_choice = chosen == "gpu" or bool(measure_cards())
    if has_chosen and has_choice and device not in (None, chosen):
        raise RuntimeError(
            f"device is {device}, but this process has already imported vLLM for the"
            f" {chosen.upper()}. Use a new process, or restart the notebook's kernel"
        )
    if chosen == "cpu":
        os.environ.update(CPU_CORE_ENVIRONMENT)


@contextmanager
def restoring_variables(*names: str, **values: str) -> Iterator[None]:
    """Sets `values` inside this. Afterwards, they and `names` are as they were."""
    before = {name: os.environ.get(name) for name in [*names, *values]}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
