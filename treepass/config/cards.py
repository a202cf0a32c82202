"""This machine's GPUs, read from the driver: that takes none of their memory."""

import pynvml

SMALL_CARD_BYTES, _LARGE_CARD_BYTES = 8 * 2**30, 70 * 2**30


def has_only_small_cards() -> bool:
    """On those, what an engine holds beside its weights leaves little room for a cache."""
    return 0 < max(measure_cards(), default=0) <= SMALL_CARD_BYTES


def has_only_large_cards() -> bool:
    """Those compute a step of bulk work about as fast as the host can launch its kernels."""
    return min(measure_cards(), default=0) >= _LARGE_CARD_BYTES


def measure_cards() -> list[int]:
    try:
        pynvml.nvmlInit()
        try:
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [pynvml.nvmlDeviceGetMemoryInfo(card).total for card in cards]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:  # no driver, or a card that uses the host's memory
        return []
