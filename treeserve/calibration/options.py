"""The keyword arguments of `calibrate`, `evaluate` and `suggest`."""

from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, Literal, get_type_hints

from pydantic import Field, ValidationError, field_validator
from pydantic.dataclasses import dataclass

from treeserve.files.table import ReadOptions
from treeserve.local import NO_EMBEDDER
from treeserve_client.options import PromptOptions, RowOptions, split_row_options
from treeserve_client.progress import Progress
from treeserve_client.wire.errors import InvalidRequestError, explain, quote
from treeserve_client.wire.request import ErrorScope

DEFAULT_HELD_OUT, MAX_HELD_OUT = 0.4, 0.9
MIN_AGREEMENT, MAX_AGREEMENT = 0.01, 0.9999
DEFAULT_MAX_ERROR = 0.05
DEFAULT_SUGGESTIONS, MAX_SUGGESTIONS = 100, 2000


class TableOptions(RowOptions, total=False):
    limit: int | None
    format: str | None
    sheet: str | None
    quotes: bool | None
    encoding: str
    progress: Progress


class ScoringOptions(TableOptions, PromptOptions, total=False):
    model: str | None
    examples: object  # type: ignore[misc]
    """As a client takes them, or a labelled table or its path."""
    confidence: float
    cache: bool


class CalibrateOptions(ScoringOptions, total=False):
    held_out: float
    agreement: float | None
    embedder: bool | Literal["none"] | None
    hidden_states: bool
    last_layer: int | None
    verbose: bool


class EvaluateOptions(ScoringOptions, total=False):
    calibration: object
    """A `Profile`, its JSON or its path."""
    coverage: float | None
    max_error: float | None
    error_scope: ErrorScope
    cascade: bool | float


class SuggestOptions(TableOptions, total=False):
    held_out: float


@dataclass(frozen=True)
class Settings(ReadOptions):
    """The options that are no keys of a task, and `max_error`, which may be either."""

    limit: int | None = Field(default=None, ge=1, le=2**62)
    progress: Progress = None
    cache: bool = True
    held_out: float = Field(default=DEFAULT_HELD_OUT, ge=0, le=MAX_HELD_OUT)
    agreement: float | None = Field(default=None, ge=MIN_AGREEMENT, le=MAX_AGREEMENT)
    embedder: bool | None = None
    """None uses one if there is one."""
    hidden_states: bool = True
    last_layer: int | None = Field(default=None, ge=1)
    verbose: bool = False
    max_error: float | None = Field(default=None, ge=1e-6, le=0.999)
    rows: int = Field(default=DEFAULT_SUGGESTIONS, ge=1, le=MAX_SUGGESTIONS)

    @field_validator("embedder", mode="before")
    @classmethod
    def _read_embedder(cls, given: object) -> object:
        if isinstance(given, str) and given != NO_EMBEDDER:
            raise ValueError("must be True or False. The client says which embedder runs")
        return False if given == NO_EMBEDDER else given


def check_names(options: Mapping[str, Any], kind: type) -> None:
    known = get_type_hints(kind)
    for name in options:
        if name not in known:
            close = get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"There are {', '.join(known)}."
            raise InvalidRequestError(f"there is no option {quote(name)} here. {advice}")


def sort_options(options: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """The others are the task's keys, which are not checked here."""
    spec, others = split_row_options(options)
    if spec.image_root and not spec.image_root.is_dir():
        raise InvalidRequestError(f"image_root: {spec.image_root} is not a folder")
    own = {key.name: others.pop(key.name) for key in fields(Settings) if key.name in others}
    try:
        settings = Settings(spec, **own)
    except ValidationError as error:
        raise InvalidRequestError(explain(error, data=own)) from None
    if others.get("calibration") is not None:
        others["max_error"] = settings.max_error
    return settings, others
