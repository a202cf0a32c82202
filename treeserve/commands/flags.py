"""Gives a command a flag for each field of its dataclasses, and of its `**keys: Unpack[...]`."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints

import typer

from treeserve_client.wire.request import Task

Command = TypeVar("Command", bound=Callable[..., None])


def _take_number_or_word(key: str, metavar: str) -> object:
    def parse(text: str) -> int | str:
        return int(text) if text.isdecimal() else text

    help_ = Task.model_fields[key].description
    return Annotated[str | None, typer.Option(parser=parse, metavar=metavar, help=help_)]


# Where a command line cannot spell all that the request takes.
_NARROWER = {
    "calibration": Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A profile from calibrate.")
    ],
    "examples": Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Labelled rows to show the model."),
    ],
    "prompt_version": _take_number_or_word("prompt_version", "VERSION"),
    "chunk_tokens": _take_number_or_word("chunk_tokens", "N|auto"),
    "cascade": Annotated[
        bool,
        typer.Option(
            "--cascade", help="Let the embedder or the drafter answer what it is sure of."
        ),
    ],
}


def with_flags(command: Command) -> Command:
    signature = inspect.signature(command)
    own = signature.parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}

    @wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flags = [flag.replace(kind=flag.KEYWORD_ONLY) for p in own for flag in _expand(p)]
    run.__signature__ = signature.replace(parameters=flags)  # type: ignore[attr-defined]
    return cast(Command, run)


def _expand(parameter: inspect.Parameter) -> Iterable[inspect.Parameter]:
    if parameter.kind == parameter.VAR_KEYWORD:
        [options] = get_args(parameter.annotation)
        return [_make_flag(name, kind) for name, kind in get_type_hints(options).items()]
    if isinstance(group := parameter.annotation, type) and is_dataclass(group):
        return inspect.signature(group).parameters.values()
    return [parameter]


def _make_flag(name: str, kind: Any) -> inspect.Parameter:
    field = Task.model_fields[name]
    annotation = _NARROWER.get(name, Annotated[kind, typer.Option(help=field.description)])
    default = None if name == "examples" else field.default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
