"""Schema to tree to probabilities to answers. Importing this file loads only the wire models."""

from treewire.errors import DecisionError, InvalidRequestError
from treewire.request import DecisionRequest
from treewire.response import DecisionResponse

__all__ = ["DecisionError", "DecisionRequest", "DecisionResponse", "InvalidRequestError"]
