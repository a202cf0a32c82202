"""What a replica is asked to write in its model's format, and the tokens that it gives back."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from tokentree.tree import Path
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import FormatName


class FormatSpec(NamedTuple):
    name: FormatName
    is_default: bool
    """Otherwise, only a request that names it gets it."""
    max_options: int
    takes_images: bool = True
    takes_instructions: bool = True
    max_image_pixels: int | None = None


class TypedQuestion(NamedTuple):
    """As `/v1/systemone` takes it."""

    name: str
    type: Literal["choice", "noul", "score"]
    instructions: Any
    criteria: Any


class State(NamedTuple):
    """The formats' word for a context."""

    value: Any
    """A text, or any JSON."""
    num_images: int = 0
    """They stand before it."""


class Questionnaire(NamedTuple):
    questions: Sequence[TypedQuestion]
    states: Sequence[State]
    instructions: str = ""


class Rendering(NamedTuple):
    """One state's prompts. Each question's is the context, and then a path of its own."""

    context: list[int]
    paths: list[Path]
    labels: list[list[list[int]]]
    """For each question and option, the tokens that choose it. The likeliest of them counts."""


Renderings: TypeAlias = list[Rendering | InvalidRequestError]
"""For each state. The message of an error does not name the state."""


class FormatWriter(Protocol):
    async def render(self, questionnaire: Questionnaire) -> Renderings:
        """Raises `InvalidRequestError` if the format cannot ask a question."""
