from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import AfterValidator, ConfigDict, Field, PlainValidator, model_validator

from treeserve_client.wire.contexts import Context, ContextError, mend_surrogates, write_text
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.input_model import ClosedModel
from treeserve_client.wire.json_input import Integer, as_integer, is_deeper, parse_json
from treeserve_client.wire.limits import (
    MAX_CONTEXTS,
    MAX_EVIDENCE,
    MAX_EXAMPLES,
    MAX_NESTING,
    MAX_PERMUTATIONS,
    MAX_REASONING_TOKENS,
    MAX_STATE_LAYERS,
    MAX_TIMEOUT_MS,
    MAX_VALUES,
    MIN_CHUNK_TOKENS,
)
from treeserve_client.wire.profile import (
    ChunkTokens,
    Fit,
    FormatName,
    Probability,
    Profile,
    PromptVersion,
)
from treeserve_client.wire.response import Role

Mode: TypeAlias = Literal["auto", "tree", "greedy"]
Layout: TypeAlias = Literal["catalogue", "question"]
Scoring: TypeAlias = Literal["forks", "whole"]
Truncation: TypeAlias = Literal["head", "tail", "ends"]
ErrorScope: TypeAlias = Literal["field", "decision"]
_Rate: TypeAlias = Annotated[float, Field(ge=1e-6, le=1 - 1e-6)]
_MIN_CONFIDENCE = 0.1
_EXCLUSIVE_KEYS = {
    "chunk_tokens": ("truncate", "trace", "reasoning_tokens", "is_cascade"),
    "evidence": ("truncate", "reasoning_tokens", "is_cascade"),
}


def _check_nesting(schema: dict[str, Any]) -> dict[str, Any]:
    if is_deeper(schema, MAX_NESTING - 1):  # the body itself is one level
        raise ValueError(f"nested more than {MAX_NESTING} levels deep")
    return schema


def _check_context(context: Any) -> Any:
    """What lies inside is read later, where a mistake can fail this context alone."""
    if isinstance(context, str):
        return mend_surrogates(context)
    entries = context if isinstance(context, list) else [context]
    if not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("must be a string, an object, or a list of messages or of content parts")
    if is_deeper(context, MAX_NESTING - 2):
        raise ValueError(f"nested more than {MAX_NESTING} levels deep")
    return context


def _check_version(version: object) -> object:
    if type(version := as_integer(version)) is not int and version not in get_args(FormatName):
        raise ValueError(f"must be an integer, or one of {', '.join(get_args(FormatName))}")
    return version


def _check_chunk_tokens(size: object) -> object:
    if size != "auto" and not (type(size := as_integer(size)) is int and size >= MIN_CHUNK_TOKENS):
        raise ValueError(f'must be "auto", or an integer of at least {MIN_CHUNK_TOKENS}')
    return size


def _check_example(context: Context) -> Context:
    try:
        write_text(context)
    except ContextError as error:
        raise ValueError(f"{error}; an example needs text, and takes no image") from None
    return context


Text: TypeAlias = Annotated[str, AfterValidator(mend_surrogates)]
CacheKey: TypeAlias = Annotated[str, Field(max_length=1024)]
_Context: TypeAlias = Annotated[
    Context, PlainValidator(_check_context, json_schema_input_type=Context)
]
_ChunkTokens: TypeAlias = Annotated[
    ChunkTokens, PlainValidator(_check_chunk_tokens, json_schema_input_type=ChunkTokens)
]
_PromptVersion: TypeAlias = Annotated[
    PromptVersion, PlainValidator(_check_version, json_schema_input_type=PromptVersion)
]


class Example(ClosedModel):
    """A context with its right answer."""

    context: Annotated[_Context, AfterValidator(_check_example)]
    decision: Annotated[dict[str, Any], AfterValidator(_check_nesting)]
    """As in a result. It may leave fields out."""


class Task(ClosedModel):
    """What to decide, and how: all of a request but its contexts."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    schema_: Annotated[dict[str, Any], AfterValidator(_check_nesting)] = Field(alias="schema")
    """Compact `{name: spec}`, or a JSON Schema object."""
    instructions: Text = ""
    """Shown to the model with the fields, and cached with them."""
    examples: list[Example] = Field([], max_length=MAX_EXAMPLES)
    """Shown to the model before each context, and cached with the fields."""
    demonstrations: bool | None = None
    """Show each value in an example made from its description. It can help a small model."""
    reasoning_tokens: Integer = Field(0, ge=0, le=MAX_REASONING_TOKENS)
    """The model first writes up to this many tokens about each context."""
    scoring: Scoring | None = None
    """`forks` weighs the tokens where values part, and `whole` weighs each value's whole text."""
    layout: Layout = "catalogue"
    """`question` asks each field on its own after the context, so that none affects another."""
    mode: Mode = "auto"
    """`tree` scores every value; `greedy` follows the best token; `auto` goes by `tree_max`."""
    tree_max: Integer = Field(MAX_VALUES, ge=0)
    """In `auto`, fields with more values than this are greedy."""
    cache_prompt: bool = True
    """False reads nothing that another request left in the prefix cache."""
    prompt_cache_key: CacheKey | None = None
    """Only requests with the same key share what is in the prefix cache."""
    model: str | None = None
    """The served model's name, or a LoRA adapter's. A server without adapters ignores it."""
    trace: bool = False
    """Return the tokens that were scored."""
    hidden_states: list[Annotated[Integer, Field(ge=1)]] = Field([], max_length=MAX_STATE_LAYERS)
    """Return the state before each answer, after each of these numbers of layers."""
    on_error: Literal["request", "item"] = "request"
    """With `item`, a context that cannot be answered gets an error in its place."""
    truncate: Truncation | None = None
    """Which part of an over-long context to keep. Without it, such a context is an error."""
    chunk_tokens: _ChunkTokens | None = None
    """Read a longer context in overlapping pieces of this size. `auto` takes the window."""
    evidence: Integer = Field(0, ge=0, le=MAX_EVIDENCE)
    """Give each field up to this many sentences of the context that support its answer."""
    top_probabilities: Integer | None = Field(None, ge=0)
    """Return only this many of each field's likeliest values."""
    prompt_version: _PromptVersion | None = None
    """The prompt's wording. If left out: the profile's, the model's own format, or the newest."""
    timeout_ms: Integer | None = Field(None, gt=0, le=MAX_TIMEOUT_MS)
    """The deadline, in place of the server's."""
    permutations: Integer = Field(1, ge=1, le=MAX_PERMUTATIONS)
    """Average over this many orders of the options."""
    calibration: Profile | None = None
    """From `treeserve calibrate`."""
    coverage: _Rate | None = None
    """Give each field a `prediction_set` that holds the truth this often."""
    max_error: _Rate | None = None
    """Give each field `abstain`, such that the other answers err no more often than this."""
    confidence: _Rate = 0.95
    """How sure it must be that `max_error` is kept."""
    error_scope: ErrorScope = "field"
    """With `decision`, fields abstain together, and any wrong one is an error."""
    cascade: bool | Probability = False
    """A small model answers what it is surer of than this, or than the profile's threshold."""

    @property
    def has_guarantee(self) -> bool:
        return bool(self.coverage or self.max_error)

    @property
    def is_cascade(self) -> bool:
        return self.cascade is not False

    @property
    def fit(self) -> Fit | None:
        """The part of the profile that answers this request."""
        return self.calibration.select_fit(self.has_guarantee) if self.calibration else None

    @property
    def first_role(self) -> Role:
        """The model that every context goes to."""
        fit = self.fit
        if fit and not fit.target.uses_model:
            return "embedder"
        if self.is_cascade:
            return fit.cascade.role if fit and fit.cascade else "draft"
        return "target"

    @property
    def uses_embedder(self) -> bool:
        return self.first_role == "embedder" or self.target_needs_embedder

    @property
    def target_needs_embedder(self) -> bool:
        """For its corrections, or to recognise the rows that `max_error` does not cover."""
        if not (fit := self.fit):
            return False
        return fit.target.uses_embedder or bool(self.max_error and fit.target.checks_similarity)

    @property
    def cascade_threshold(self) -> float:
        """With 0, the first model answers all that it can."""
        fit = self.fit
        if fit and not fit.target.uses_model:
            return 0
        return (
            fit.cascade.threshold if fit and fit.cascade and self.cascade is True else self.cascade
        )

    def inherit_from_profile(self) -> Self:
        """With the profile's choice wherever the request leaves one open."""
        if not self.calibration:
            return self
        setup, keys = self.calibration.setup, ("prompt_version", "scoring", "demonstrations")
        inherited = {key: getattr(setup, key) for key in keys if getattr(self, key) is None}
        return self.model_copy(update=inherited)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        has_threshold = self.fit and self.fit.cascade
        if self.has_guarantee and not self.calibration:
            raise ValueError("coverage and max_error need a calibration profile")
        if self.has_guarantee and self.is_cascade and not (has_threshold and self.cascade is True):
            raise ValueError(
                "a guarantee holds for a cascade only if the two were calibrated together:"
                " calibrate with an agreement, and set cascade to true"
            )
        if self.cascade is True and not has_threshold:
            raise ValueError("cascade needs a threshold, or a profile calibrated with an agreement")
        if self.max_error and self.confidence < _MIN_CONFIDENCE:
            raise ValueError(
                f"confidence: must be at least {_MIN_CONFIDENCE}. It is the chance that max_error"
                " is kept, such as 0.95, and not the chance that it is broken"
            )
        if self.reasoning_tokens and self.layout == "question":
            raise ValueError("reasoning_tokens needs the catalogue layout, where fields come first")
        if self.trace and self.permutations > 1:
            raise ValueError("trace is for one order of the options; leave out permutations")
        for key, others in _EXCLUSIVE_KEYS.items():
            if getattr(self, key) and (other := next(filter(self.__getattribute__, others), None)):
                raise ValueError(f"{key} cannot go with {other.removeprefix('is_')}")
        if self.evidence and self.first_role == "embedder":
            raise ValueError("evidence needs the language model, and this profile does without it")
        return self

    @classmethod
    def from_body(cls, body: bytes | bytearray) -> Self:
        return cls.from_data(parse_json(body))

    @classmethod
    def from_data(cls, data: object) -> Self:
        if not isinstance(data, Mapping):
            keys = "contexts and schema" if "contexts" in cls.model_fields else "a schema"
            raise InvalidRequestError(f"the request must be a JSON object with {keys}")
        return super().from_data(dict(data))

    def with_contexts(self, contexts: list[Context]) -> "DecisionRequest":
        """They are not validated, so there may be any number."""
        keys: dict[str, Any] = {**dict(self), "contexts": contexts}
        return DecisionRequest.model_construct(**keys)


class DecisionRequest(Task):
    """A task, and the contexts to decide on."""

    contexts: list[_Context] = Field(min_length=1, max_length=MAX_CONTEXTS)
    """Texts, records, chats or content parts. Results keep their order."""
