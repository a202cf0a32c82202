"""Schema to tree to probabilities to answers. Importing this file loads only the wire models."""

from decision.errors import DecisionError, InvalidRequestError
from decision.request import DecisionRequest
from decision.response import DecisionResponse

__all__ = ["DecisionError", "DecisionRequest", "DecisionResponse", "InvalidRequestError"]
