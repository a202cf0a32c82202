"""The keys of `DecisionRequest` that callers choose, for the client and the commands alike.

Their defaults and descriptions are the request's own.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypedDict

from pydantic_core import to_jsonable_python

from treeserve_client.contexts import to_context
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import Profile
from treeserve_client.wire.request import ErrorScope, Example, Layout, Mode, Scoring, Truncation


class PromptOptions(TypedDict, total=False):
    """Flags of every command that reads rows."""

    instructions: str
    examples: Sequence[Example | Mapping[str, Any]]
    demonstrations: bool
    reasoning_tokens: int
    scoring: Scoring
    layout: Layout
    truncate: Truncation
    permutations: int
    prompt_version: int


class ProfileOptions(PromptOptions, total=False):
    """Flags of the commands that can apply a profile."""

    calibration: Profile | Mapping[str, Any] | str | PathLike[str]
    coverage: float
    max_error: float
    confidence: float
    error_scope: ErrorScope
    cascade: bool | float


class Options(ProfileOptions, total=False):
    """Keyword arguments of the client."""

    model: str
    mode: Mode
    tree_max: int
    cache_prompt: bool
    prompt_cache_key: str
    top_probabilities: int
    timeout_ms: int


def write_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As keys of a request's JSON, with a profile's file read."""
    loaded: dict[str, Any] = {}
    if isinstance(profile := options.get("calibration"), str | PathLike):
        profile = Profile.load(profile)
    if isinstance(profile, Profile):
        loaded["calibration"] = profile.model_dump()
    if examples := options.get("examples"):
        loaded["examples"] = [_write_example(*pair) for pair in enumerate(examples)]
    return {**options, **loaded, "on_error": "item"}


def _write_example(number: int, example: object) -> Any:
    """The server names any other mistake."""
    keys = dict(example) if isinstance(example, Example) else example
    if isinstance(keys, Mapping) and "context" in keys:
        try:
            keys = {**keys, "context": to_context(keys["context"])}
        except ContextError as error:
            raise InvalidRequestError(f"examples[{number}].context {error}") from None
    # A decision may be an instance of the schema's model.
    return to_jsonable_python(keys, by_alias=True)
