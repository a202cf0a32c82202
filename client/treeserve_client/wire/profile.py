"""A calibration profile. Users store these, so every version must always load, and mean the same.

Version 2 only adds keys.
"""

from base64 import b64decode
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, model_validator

from treeserve_client.replacing import replacing
from treeserve_client.wire.errors import InvalidRequestError, explain, quote
from treeserve_client.wire.input_model import InputModel

VERSIONS = (1, 2)
MAX_HELD_OUT_ROWS = 5000
MAX_STATE_WEIGHTS = 2**20
"""Of one stage. They also bound the states that a context's scores bring with them."""

Probability: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Method: TypeAlias = Literal[
    "label bias", "temperature", "bias", "matrix", "embedding", "both", "states"
]
"""The first four read only the model's scores. The last may read all three sources."""
FormatName: TypeAlias = Literal["knowline", "liquid", "letters"]
PromptVersion: TypeAlias = int | FormatName
"""A number is one of treeserve's own prompts. A name is a format that a model was trained on."""
ChunkTokens: TypeAlias = int | Literal["auto"]
EmbedderPrompt: TypeAlias = Annotated[str, Field(max_length=1024)]
_Weight: TypeAlias = Annotated[float, Field(ge=-1e9, le=1e9)]


def _count_numbers(packed: str) -> float:
    return (len(packed) // 4 * 3 - packed[-2:].count("=")) / 2


def _check_packing(packed: str) -> str:
    if len(b64decode(packed, validate=True)) % 2:
        raise ValueError("must be 16-bit numbers")
    return packed


Packed: TypeAlias = Annotated[str, AfterValidator(_check_packing)]
"""Little-endian 16-bit floats, in base64. As JSON numbers, they would slow every request."""


def _added_later(default: object) -> Any:
    """A profile without the key is written without it, as resume files hold its digest."""
    return Field(default, exclude_if=lambda value: value == default)


class _Model(InputModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Weights(_Model):
    """Which model scores, whatever name it is served under."""

    model: str
    revision: str
    """A commit, or the digest of a folder."""
    quantization: str | None = None
    adapter: str | None = _added_later(None)
    """The digest of a LoRA adapter's files."""


class Setup(_Model):
    """All of a request that moves its scores."""

    schema_digest: str
    instructions: str
    layout: str
    permutations: int
    prompt_version: PromptVersion
    scoring: Literal["forks", "whole"] = _added_later("forks")
    demonstrations: bool = _added_later(False)
    reasoning_tokens: int = _added_later(0)
    examples_digest: str = _added_later("")
    truncate: str | None = _added_later(None)
    """Version 1 does not record it."""
    chunk_tokens: ChunkTokens | None = _added_later(None)
    field_digests: dict[str, dict[str, str]] = _added_later({})
    """Of each part of each field, to name what has changed."""


class Correction(_Model):
    """Gives the logits `scale * x + x @ matrix + e @ embedding + h @ state + bias`.

    x holds the model's centred log-probabilities, e is the context's embedding, and h is the
    model's hidden state after `layer` layers.
    """

    method: Method
    scale: _Weight = 1.0
    bias: list[_Weight]
    matrix: list[list[_Weight]] = Field([])
    embedding: Packed = _added_later("")
    """A row for each of the embedder's dimensions."""
    state: Packed = _added_later("")
    layer: Annotated[int, Field(ge=0)] = _added_later(0)

    @property
    def uses_model(self) -> bool:
        return self.method != "embedding"

    @property
    def uses_scores(self) -> bool:
        return bool(self.scale or self.matrix)

    @property
    def state_width(self) -> float:
        return _count_numbers(self.state) / max(1, len(self.bias))

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.matrix and {len(self.matrix), *map(len, self.matrix)} != {len(self.bias)}:
            raise ValueError("the matrix must be square, and as wide as the bias")
        if bool(self.state) != bool(self.layer) or (self.state and not self.uses_model):
            raise ValueError("a state needs a layer, and a method that uses the model")
        return self


class Outcomes(_Model):
    """How labelled rows that no fit has seen were answered."""

    probabilities: list[Probability] = Field(max_length=MAX_HELD_OUT_ROWS)
    """Of each reported value."""
    are_right: list[bool]
    unfamiliar: list[int] = _added_later([])
    """The indices of the rows that would abstain whatever their probability."""
    forecast: Annotated[list[Probability], Field(max_length=100)] = _added_later([])
    """From the fitted rows: the error of evenly growing shares of the answers, surest first."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len({len(column) for key, column in self if key not in ("unfamiliar", "forecast")}) > 1:
            raise ValueError("its lists must be equally long")
        return self


class FieldOutcomes(Outcomes):
    truths: list[Probability]
    """The probability of each label, or the lowest of a row's labels."""


class Holdout(_Model):
    fields: dict[str, FieldOutcomes]
    decision: Outcomes


class Reference(_Model):
    """How the profile's own rows were answered. Rows that are answered otherwise have drifted."""

    num_rows: int = Field(gt=0)
    probabilities: list[float]
    """Evenly spaced quantiles of the whole decision's probability."""
    similarities: list[float]
    """The same of `Result.similarity`. Empty without an embedder."""
    shares: dict[str, list[Probability]]
    """By field: how often each value was reported."""


class Familiarity(_Model):
    """A row that is below any of these floors is unlike the profile's own."""

    label_masses: dict[str, Probability]
    """By field."""
    similarity: float | None = None


class Stage(_Model):
    weights: Weights
    corrections: dict[str, Correction]
    """By variable."""
    holdout: Holdout
    reference: Reference | None = _added_later(None)
    familiarity: Familiarity | None = _added_later(None)
    has_pointers: bool = _added_later(False)
    """Some fields have no correction, as the model finds their values in each context."""

    @property
    def checks_similarity(self) -> bool:
        return self.familiarity is not None and self.familiarity.similarity is not None

    @model_validator(mode="after")
    def _check_states(self) -> Self:
        if sum(_count_numbers(own.state) for own in self.corrections.values()) > MAX_STATE_WEIGHTS:
            raise ValueError(f"has over {MAX_STATE_WEIGHTS:,} weights on hidden states")
        return self

    @property
    def uses_model(self) -> bool:
        corrections = self.corrections.values()
        return self.has_pointers or not corrections or any(c.uses_model for c in corrections)

    @property
    def uses_embedder(self) -> bool:
        return any(correction.embedding for correction in self.corrections.values())


class Cascade(Stage):
    """The first stage's weights and corrections, and the outcomes of both stages together."""

    threshold: Probability
    """The first stage answers if its decision is likelier than this."""
    agreement: Probability
    role: Literal["draft", "embedder"] = _added_later("draft")


class Fit(_Model):
    """All that was fitted to one set of rows."""

    target: Stage
    cascade: Cascade | None = None


class EmbeddingSpace(_Model):
    weights: Weights
    mean: Packed
    """The direction of the profile's rows."""
    prompt: EmbedderPrompt | None = _added_later(None)
    """What went before each text, if not the embedder's default."""


class Profile(_Model):
    version: Literal[1, 2] = 1
    setup: Setup
    data_digest: str
    """Of each file that it was made from, joined by spaces."""
    target: Stage
    cascade: Cascade | None = None
    refit: Fit | None = _added_later(None)
    """On the held-out rows too. It is more accurate, and can back no guarantee."""
    embedder: EmbeddingSpace | None = _added_later(None)

    def select_fit(self, has_guarantee: bool) -> Fit:
        if self.refit and not has_guarantee:
            return self.refit
        return Fit(target=self.target, cascade=self.cascade)

    def list_stages(self) -> list[Stage]:
        fits = [self.select_fit(has_guarantee=True), *filter(None, [self.refit])]
        return [stage for fit in fits for stage in (fit.target, fit.cascade) if stage]

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("version", 1) not in VERSIONS:
            raise ValueError(f"has version {quote(data['version'])}; this treeserve reads 1 and 2")
        return data

    @model_validator(mode="after")
    def _check_embedder(self) -> Self:
        width = _count_numbers(self.embedder.mean) if self.embedder else 0
        for stage in self.list_stages():
            is_embedder = isinstance(stage, Cascade) and stage.role == "embedder"
            if is_embedder and stage.uses_model:
                raise ValueError("the embedder's corrections must all have the method embedding")
            if stage.checks_similarity and not width:
                raise ValueError("a floor of similarity needs an embedder")
            if isinstance(stage, Cascade) and any(c.state for c in stage.corrections.values()):
                raise ValueError("a cascade's first stage cannot read hidden states")
            for own in stage.corrections.values():
                size = _count_numbers(own.embedding)
                if (size or not own.uses_model) and not 0 < size == width * len(own.bias):
                    raise ValueError("a correction's embedding does not fit the embedder")
        return self

    def save(self, path: str | PathLike[str]) -> None:
        """An old file stays until the new one is whole."""
        with replacing(Path(path)) as file:
            file.write(self.model_dump_json().encode())

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        """In full, it would fill a notebook with numbers."""
        yield "model", self.target.weights.model
        yield "fields", list(self.setup.field_digests or self.target.holdout.fields)
        yield "embedder", self.embedder and self.embedder.weights.model
        yield "held_out_rows", len(self.target.holdout.decision.are_right)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        try:
            return cls.model_validate_json(Path(path).read_bytes())
        except ValidationError as error:
            raise InvalidRequestError(f"{path}: is not a profile: {explain(error, 2)}") from None
