"""A calibration profile. Users store these, so version 1 must always load, and mean the same."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from decision.errors import InvalidRequestError, explain, quote

MAX_HELD_OUT_ROWS = 5000

Probability: TypeAlias = Annotated[float, Field(ge=0, le=1)]
_Weight: TypeAlias = Annotated[float, Field(ge=-1e9, le=1e9)]


def _added_later(default: object) -> Any:
    """A profile without the key is written without it, as resume files hold its digest."""
    return Field(default, exclude_if=lambda value: value == default)


class _Model(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )


class Weights(_Model):
    """Which model scores, whatever name it is served under."""

    model: str
    revision: str
    """A commit, or the digest of a folder."""
    quantization: str | None = None


class Setup(_Model):
    """All of a request that moves its scores."""

    schema_digest: str
    instructions: str
    layout: str
    permutations: int
    prompt_version: int
    scoring: Literal["forks", "whole"] = _added_later("forks")
    demonstrations: bool = _added_later(False)
    reasoning_tokens: int = _added_later(0)
    examples_digest: str = _added_later("")


class Correction(_Model):
    """From centred log-probabilities x to the logits `scale * x + x @ matrix + bias`."""

    method: Literal["label bias", "temperature", "bias", "matrix"]
    scale: _Weight = 1.0
    bias: list[_Weight] = Field(fail_fast=True)
    matrix: list[Annotated[list[_Weight], Field(fail_fast=True)]] = Field([], fail_fast=True)

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.matrix and {len(self.matrix), *map(len, self.matrix)} != {len(self.bias)}:
            raise ValueError("the matrix must be square, and as wide as the bias")
        return self


class Outcomes(_Model):
    """How labelled rows that no fit has seen were answered."""

    probabilities: list[Probability] = Field(max_length=MAX_HELD_OUT_ROWS, fail_fast=True)
    """Of each reported value."""
    are_right: list[bool] = Field(fail_fast=True)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len({len(column) for _, column in self}) > 1:
            raise ValueError("its lists must be equally long")
        return self


class FieldOutcomes(Outcomes):
    truths: list[Probability] = Field(fail_fast=True)
    """The probability of each label, or the lowest of a row's labels."""


class Holdout(_Model):
    fields: dict[str, FieldOutcomes]
    decision: Outcomes


class Stage(_Model):
    weights: Weights
    corrections: dict[str, Correction]
    """By variable."""
    holdout: Holdout


class Cascade(Stage):
    """The draft model's weights and corrections, and the outcomes of both models together."""

    threshold: Probability
    """The draft answers if its decision is likelier than this."""
    agreement: Probability


class Profile(_Model):
    version: Literal[1] = 1
    setup: Setup
    data_digest: str
    """Of the file that it was made from."""
    target: Stage
    cascade: Cascade | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("version", 1) != 1:
            raise ValueError(f"has version {quote(data['version'])}; this treeserve reads 1")
        return data

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        try:
            return cls.model_validate_json(Path(path).read_bytes())
        except ValidationError as error:
            raise InvalidRequestError(f"{path}: is not a profile: {explain(error, 2)}") from None
