"""Which of vLLM's decision formats a checkpoint has."""

from vllm.config import ModelConfig
from vllm.entrypoints.openai.decisions import knowline, strategies
from vllm.entrypoints.openai.decisions.question_types import LABELS

from decision.prompt.formats import FormatSpec

# A checkpoint that was tuned on letters looks like any other, unless its config has this key.
_MARKER = "decision_format"


def find_format(model: ModelConfig) -> FormatSpec:
    """Raises `ValueError` for a decision model that we would prompt in the wrong format."""
    strategy = strategies.READ_STRATEGIES.get(model.architecture, strategies.NextTokenStrategy)
    if strategies.has_knowline_marker(model):
        strategy = strategies.select_read_strategy(model, ["generate"])
    if strategy is strategies.KnowLineStrategy:
        return FormatSpec(
            "knowline", True, knowline.MAX_LABELS, takes_images=False, takes_instructions=False
        )
    if strategy is strategies.LiquidStrategy:
        max_pixels = strategies.LiquidStrategy.max_image_pixels
        return FormatSpec("liquid", True, len(LABELS), max_image_pixels=max_pixels)
    if strategy is not strategies.NextTokenStrategy:
        raise ValueError(
            f"{model.architecture} is a decision model that needs more than a causal pass and the"
            " next token's probabilities, which is all that the tree pass gives. Use `vllm serve`"
        )
    if (marker := getattr(model.hf_config, _MARKER, None)) not in (None, "letters"):
        raise ValueError(f"the model's config has {_MARKER} {marker!r}; only 'letters' is known")
    return FormatSpec("letters", marker == "letters", len(LABELS))
