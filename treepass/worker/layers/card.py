"""What our kernels' tiles must fit."""

from functools import cache
from typing import NamedTuple

import triton


class Card(NamedTuple):
    capability: int
    """Such as 75."""
    shared_bytes: int
    """That one program may take."""
    num_cores: int
    """Its multiprocessors."""


@cache
def describe_card() -> Card:
    if triton.knobs.runtime.interpret:
        return Card(90, 2**17, 4)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    capability = driver.get_current_target().arch
    return Card(capability, properties["max_shared_mem"], properties["multiprocessor_count"])


def pad_size(size: int) -> int:
    """To one that a matrix product takes."""
    return max(16, int(triton.next_power_of_2(size)))
