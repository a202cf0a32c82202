"""The requests, responses and errors that a server and its clients share."""

from treewire.errors import DecisionError, InvalidRequestError
from treewire.request import DecisionRequest
from treewire.response import DecisionResponse

__all__ = ["DecisionError", "DecisionRequest", "DecisionResponse", "InvalidRequestError"]
