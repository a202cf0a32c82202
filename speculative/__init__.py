"""From a draft to the tokens that the target accepts. Imports neither Ray nor vLLM."""

from speculative.draft import Distribution, Draft, Verdict
from speculative.draft_request import DraftRequest, Sampling
from speculative.options import SpeculationOptions

Ask = DraftRequest
"""Its name in the first release."""

__all__ = [
    "Ask",
    "Distribution",
    "Draft",
    "DraftRequest",
    "Sampling",
    "SpeculationOptions",
    "Verdict",
]
