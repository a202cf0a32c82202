import json
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from decision.errors import InvalidRequestError, explain, quote
from decision.limits import MAX_CONTEXTS, MAX_NESTING, MAX_TIMEOUT_MS, MAX_VALUES

Mode: TypeAlias = Literal["auto", "tree", "greedy"]
Layout: TypeAlias = Literal["catalogue", "question"]
Truncation: TypeAlias = Literal["head", "tail", "ends"]


def _mend_surrogates(text: str) -> str:
    """Half an emoji, left where a client cut a string, becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _check_nesting(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    for _ in range(MAX_NESTING - 1):  # the body itself is one level
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"nested more than {MAX_NESTING} levels deep")
    return schema


Text: TypeAlias = Annotated[str, AfterValidator(_mend_surrogates)]


class DecisionRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    contexts: list[Text] = Field(min_length=1, max_length=MAX_CONTEXTS, fail_fast=True)
    """The texts to decide on. Results keep their order."""
    schema_: Annotated[dict[str, Any], AfterValidator(_check_nesting)] = Field(alias="schema")
    """Compact `{name: spec}`, or a JSON Schema object."""
    instructions: Text = ""
    """Shown to the model with the fields, and cached with them."""
    layout: Layout = "catalogue"
    """`question` asks each field on its own after the context, so that none affects another."""
    mode: Mode = "auto"
    """`tree` scores every value; `greedy` follows the best token; `auto` goes by `tree_max`."""
    tree_max: int = Field(MAX_VALUES, ge=0)
    """In `auto`, fields with more values than this are greedy."""
    cache_prompt: bool = True
    """False reads nothing that another request left in the prefix cache."""
    model: str | None = None
    """Accepted and ignored: a server has one model."""
    trace: bool = False
    """Return the tokens that were scored."""
    on_error: Literal["request", "item"] = "request"
    """With `item`, a context that cannot be answered gets an error in its place."""
    truncate: Truncation | None = None
    """Which part of an over-long context to keep. Without it, such a context is an error."""
    top_probabilities: int | None = Field(None, ge=0)
    """Return only this many of each field's likeliest values."""
    prompt_version: int | None = None
    """The prompt's wording. The newest, if left out."""
    timeout_ms: int | None = Field(None, gt=0, le=MAX_TIMEOUT_MS)
    """The deadline, in place of the server's."""

    @classmethod
    def from_body(cls, body: bytes | bytearray) -> Self:
        return cls.from_data(parse_json(body))

    @classmethod
    def from_data(cls, data: object) -> Self:
        if not isinstance(data, Mapping):
            raise InvalidRequestError("the request must be a JSON object with contexts and schema")
        try:
            return cls.model_validate(dict(data), by_name=False)
        except ValidationError as error:
            raise InvalidRequestError(explain(error)) from None


def parse_json(body: bytes | bytearray, subject: str = "the body") -> Any:
    # Pydantic's own parser would fail a whole batch for half an emoji.
    try:
        return json.loads(body, object_pairs_hook=_refuse_repeated_keys)
    except RecursionError:
        raise InvalidRequestError(f"nested more than {MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise InvalidRequestError(f"{subject} is not valid JSON: {error}") from None


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidRequestError(f"the key {quote(key)} appears twice in one object")
    return members
