from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, computed_field

from treeserve_client.wire.errors import ErrorResponse
from treeserve_client.wire.profile import PromptVersion, Weights

Value: TypeAlias = bool | int | float | str | None
Role: TypeAlias = Literal["target", "draft", "embedder"]
Source: TypeAlias = str | int
"""A record's key, or the index of a message or a part."""


def _optional() -> Any:
    """A key that is left out, rather than null, where it does not apply."""
    return Field(None, exclude_if=lambda value: value is None)


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Evidence(_Model):
    """A sentence of the context."""

    text: str
    start: int
    end: int
    source: Source | None = _optional()
    probability: float
    """Among the context's sentences."""


class FieldAnswer(_Model):
    value: Value | list[Value]
    probability: float
    """Of `value`, among the allowed values. For a list, of exactly these labels."""
    probabilities: dict[str, float] | None = _optional()
    """Tree fields only. Keyed by the bare string, or by the JSON text of any other value."""
    interval_p10_p90: tuple[Value, Value] | None = _optional()
    """Numeric tree fields only."""
    expected_value: float | None = _optional()
    """Numeric tree fields only: the mean under `probabilities`, given that it is not null."""
    scored_nodes: int
    """Points where the model chose between tokens."""
    tree: bool
    label_mass: float | None
    """How much of the model's probability the allowed tokens had at the first such point."""
    prediction_set: list[Value] | None = _optional()
    """With `coverage`. Likeliest first."""
    abstain: bool | None = _optional()
    """With `max_error`. If true, `value` is not covered by it."""
    start: int | list[int] | None = _optional()
    """Of a span, in code points. A list of spans has a list, as it has for the next two."""
    end: int | list[int] | None = _optional()
    source: Source | list[Source] | None = _optional()
    """The text that those offsets are in, unless the context is a plain one."""
    index: int | None = _optional()
    """With `choices_from`: of `value` among the row's choices."""
    shortlist: int | None = _optional()
    """If the model chose from a shortlist: its size. The probabilities are among those values."""
    evidence: list[Evidence] | None = _optional()
    """With `evidence`. Likeliest first."""


class FieldTrace(_Model):
    prompt_token_ids: list[int]
    paths: dict[str, list[int]]
    """The tokens that follow the prompt, for each value."""
    bias: dict[str, float] | None = _optional()
    """Added to each value's log-probability, for the model's lean and a phrase's next token."""


class ResultUsage(_Model):
    context_tokens: int
    scored_rows: int
    truncated_tokens: int | None = _optional()
    reasoning_tokens: int | None = _optional()


class Result(_Model):
    decision: dict[str, Any]
    """An instance of the schema."""
    fields: dict[str, FieldAnswer]
    """Flat: the names of nested fields are joined with dots."""
    usage: ResultUsage
    reasoning: str | None = _optional()
    """With `reasoning_tokens`: what the model wrote before the fields were scored."""
    trace: dict[str, FieldTrace] | None = _optional()
    answered_by: Role | None = _optional()
    """With `cascade`, or if the embedder answered. So is the next."""
    model: str | None = _optional()
    similarity: float | None = _optional()
    """If the embedder read it: the cosine of the context with the mean of the profile's rows."""
    unfamiliar: bool | None = _optional()
    """With `max_error`: true if every field abstains, as the context is unlike those rows."""
    hidden_states: dict[str, dict[int, str]] | None = _optional()
    """If asked for: by variable and layer, little-endian 16-bit floats in base64."""


class Usage(ResultUsage):
    prompt_tokens: int
    """The shared prefix, once, and every context."""
    cached_tokens: int
    """How much of the shared prefix was already in the cache."""


class Timings(_Model):
    prefill_ms: float
    """From the first context entering the engine to the last one leaving it."""
    scoring_ms: float
    """All the rest."""
    total_ms: float
    rounds: int
    per_decision_ms: float


class DecisionResponse(_Model):
    object: Literal["decision"] = "decision"
    model: str
    created: int
    prompt_version: PromptVersion
    scoring: Literal["forks", "whole"] = "forks"
    demonstrations: bool = False
    """Whether the prompt had any."""
    results: list[Result | ErrorResponse]
    usage: Usage
    timings: Timings
    weights: dict[Role, Weights] = {}
    """Of each model that scored."""
    fingerprints: dict[Role, str] = {}
    """Of each language model that scored. One changes with any setting that moves its scores."""
    warnings: list[str] = []
    """What could not be done as asked."""


class FieldDescription(_Model):
    name: str
    values: list[Value]
    keys: list[str]
    """Of each value in an answer's `probabilities`."""
    is_list: bool
    is_numeric: bool
    kind: Literal["span", "choices_from", "shortlist"] | None = _optional()
    """Where its values come from, if each context has its own. It then lists none."""


class StateShape(_Model):
    num_layers: int
    width: int
    stops_early: bool
    """Whether the model can skip its later layers."""


class TaskDescription(_Model):
    """What every response to a task would say, and the fields that its results would have."""

    object: Literal["task"] = "task"
    model: str
    prompt_version: PromptVersion
    scoring: Literal["forks", "whole"]
    demonstrations: bool
    fields: list[FieldDescription]
    weights: dict[Role, Weights]
    """Without the target's if the embedder answers first, as that may leave it asleep."""
    fingerprints: dict[Role, str]
    warnings: list[str]
    hidden_states: StateShape | None = _optional()
    """The target's, if they can be read."""


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "treeserve"
    parent: str | None = _optional()
    """Of a LoRA adapter."""


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard] = Field(min_length=1)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def models(self) -> list[dict[str, str]]:
        """The same in TypeSafe's format."""
        return [
            {
                "name": card.id,
                "description": "Served by treeserve.",
                "release_date": datetime.fromtimestamp(card.created, UTC).date().isoformat(),
            }
            for card in self.data
        ]
