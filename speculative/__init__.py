"""From a draft to the tokens that the target accepts. Imports neither Ray nor vLLM."""

from speculative.draft import Distribution
from speculative.draft_request import DraftRequest, Sampling
from speculative.options import SpeculationOptions

__all__ = ["Distribution", "DraftRequest", "Sampling", "SpeculationOptions"]
