"""Which model runs when none is named: the better of two, if it fits this machine."""

from treepass.config.cards import SMALL_CARD_BYTES, measure_cards
from treepass.config.memory import measure_memory
from treeserve.environment import Device

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

# A machine that is sold as 16 GB reports a little more than this.
_MIN_MEMORY_BYTES = 15 * 2**30


def choose_model(device: Device | None = None) -> str:
    """It goes by all the memory and not by what is free, so one machine always chooses alike."""
    if device != "cpu" and (cards := measure_cards()):
        fits = min(cards) > SMALL_CARD_BYTES
    else:
        fits = measure_memory() >= _MIN_MEMORY_BYTES
    return DEFAULT_MODEL if fits else SMALL_MODEL
