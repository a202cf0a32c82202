"""From a draft to the tokens that the target accepts. Imports neither Ray nor vLLM."""

from speculative.draft import Distribution, Draft, Verdict
from speculative.draft_request import Ask, Sampling
from speculative.options import SpeculationOptions

__all__ = ["Ask", "Distribution", "Draft", "Sampling", "SpeculationOptions", "Verdict"]
