"""The keys of a `Task` that callers choose, for the client and the commands alike.

Their defaults and descriptions are the task's own.
"""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

from pydantic_core import to_jsonable_python

from treeserve_client.contexts import to_context
from treeserve_client.progress import Progress
from treeserve_client.schemas import SchemaAdapter
from treeserve_client.tables.libraries import find_frame
from treeserve_client.tables.row_context import ContextSpec
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import ChunkTokens, Profile, PromptVersion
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
    chunk_tokens: ChunkTokens
    permutations: int
    prompt_version: PromptVersion


class ProfileOptions(PromptOptions, total=False):
    """Flags of the commands that can apply a profile."""

    calibration: Profile | Mapping[str, Any] | str | PathLike[str]
    coverage: float
    max_error: float
    confidence: float
    error_scope: ErrorScope
    cascade: bool | float


class DecideOptions(ProfileOptions, total=False):
    """Flags of the command that writes answers."""

    evidence: int


class Options(DecideOptions, total=False):
    """Keyword arguments of the client. All but `progress` are keys of the task."""

    progress: Progress
    model: str
    mode: Mode
    tree_max: int
    cache_prompt: bool
    prompt_cache_key: str
    top_probabilities: int
    timeout_ms: int


class RowOptions(TypedDict, total=False):
    """What a row's context is made of. Without any, it is the column `text`."""

    column: str | Sequence[str]
    columns: str | Sequence[str]
    template: str | None
    image_column: str | Sequence[str]
    image_root: str | PathLike[str] | None


class LabelOptions(Options, RowOptions, total=False):
    """Keyword arguments of `label`, which shows its progress unless told not to."""

    probabilities: bool


def split_row_options(options: Mapping[str, Any]) -> tuple[ContextSpec, dict[str, Any]]:
    """Also gives the other options."""

    def list_names(key: str) -> list[str]:
        names = options.get(key)
        is_several = isinstance(names, Iterable) and not isinstance(names, str)
        return [] if names is None else [*map(str, names if is_several else [names])]

    root = options.get("image_root")
    spec = ContextSpec(
        list_names("column") + list_names("columns"),
        options.get("template"),
        list_names("image_column"),
        Path(root).absolute() if root else None,
    )
    return spec, {key: own for key, own in options.items() if key not in RowOptions.__annotations__}


def write_task(schema: SchemaAdapter, options: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON, with a profile's file read."""
    task = {**options, "on_error": "item", "schema": schema.json_schema}
    if isinstance(profile := options.get("calibration"), str | PathLike):
        profile = Profile.load(profile)
    if isinstance(profile, Profile):
        task["calibration"] = profile.model_dump()
    examples = options.get("examples", ())
    if find_frame(examples) is not None:
        raise TypeError('examples must be a list, each with a "context" and a "decision"')
    if examples:
        named = map(schema.write_example, examples)
        task["examples"] = [_write_example(*pair) for pair in enumerate(named)]
    return task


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
