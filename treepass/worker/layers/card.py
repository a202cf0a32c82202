"""What our kernels' tiles must fit."""

from typing import NamedTuple

import triton


class Card(NamedTuple):
    capability: int
    """Such as 75."""
    shared_bytes: int
    """That one program may take."""


def describe_card() -> Card:
    if triton.knobs.runtime.interpret:
        return Card(90, 2**17)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Card(driver.get_current_target().arch, properties["max_shared_mem"])


def pad_size(size: int) -> int:
    """To one that a matrix product takes."""
    return max(16, int(triton.next_power_of_2(size)))
