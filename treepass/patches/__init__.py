"""Checks and applies the changes in `table.toml`. Importing this imports neither vLLM nor Ray."""

import inspect
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache, partial
from importlib import resources
from pkgutil import resolve_name
from types import ModuleType
from typing import Literal, TypeAlias

Place: TypeAlias = Literal["ray", "frontend", "core", "rank", "cpu_rank", "flash_attention"]
"""Where entries are checked. No other process has to import their modules."""

PATCHES = tomllib.loads(resources.files(__name__).joinpath("table.toml").read_text("utf-8"))
_ENTRIES = {
    (owner, entry.lstrip("+").partition("(")[0]): entry
    for owners in PATCHES.values()
    for owner, entries in owners.items()
    for entry in entries
}


class PatchError(RuntimeError):
    pass


def check_patches(place: Place) -> None:
    for owner, entries in PATCHES[place].items():
        for entry in entries:
            _check(owner, entry)


def patch(target: object, name: str, replacement: object) -> None:
    """Sets an attribute of a module, a class or an object, if the table lists it."""
    owners = _name_owners(target)
    listed = [owner for owner in owners if (owner, name) in _ENTRIES]
    if not listed:
        raise PatchError(f"{owners[0]}.{name} is not in treepass/patches/table.toml")
    _check(listed[0], _ENTRIES[listed[0], name])
    setattr(target, name, replacement)


def wrap(target: object, name: str, wrapper: Callable[..., object]) -> None:
    """Patches a function with one that is given the stock function as its first argument."""
    patch(target, name, partial(wrapper, getattr(target, name)))


@contextmanager
def patching(target: object, name: str, replacement: object) -> Iterator[None]:
    stock = vars(target).get(name)
    patch(target, name, replacement)
    try:
        yield
    finally:
        if stock is None:  # it came from a class
            delattr(target, name)
        else:
            setattr(target, name, stock)


def _name_owners(target: object) -> list[str]:
    if isinstance(target, ModuleType):
        return [target.__name__]
    kind = target if isinstance(target, type) else type(target)
    return [f"{base.__module__}:{base.__qualname__}" for base in kind.__mro__]


@cache  # a second look would find our own replacement
def _check(owner: str, entry: str) -> None:
    if problem := _find_problem(owner, entry):
        raise PatchError(
            f"treeserve relies on {owner}.{entry.lstrip('+')}, but {problem}."
            " Install the versions of vLLM and Ray that treeserve requires."
        )


def _find_problem(owner: str, entry: str) -> str | None:
    try:
        holder = resolve_name(owner if ":" in owner else f"{owner}:")
    except (ImportError, AttributeError) as error:
        return f"it cannot be imported ({error})"
    name, is_function, expected = entry.removesuffix(")").partition("(")
    if name.startswith("+"):
        return "that name is taken" if hasattr(holder, name[1:]) else None
    if not hasattr(holder, name):
        return None if not is_function and _is_on_instances(holder, name) else "it is missing"
    if not is_function:
        return None
    parameters = inspect.signature(getattr(holder, name)).parameters
    found = ", ".join(parameter for parameter in parameters if parameter != "self")
    return None if fnmatchcase(found, expected.replace("...", "*")) else f"it now takes ({found})"


def _is_on_instances(kind: object, name: str) -> bool:
    """No instance exists yet, so it is enough that the class declares it or a method names it."""
    for base in getattr(kind, "__mro__", ()):
        methods = filter(inspect.isfunction, vars(base).values())
        is_named = any(name in inspect.unwrap(method).__code__.co_names for method in methods)
        if is_named or name in inspect.get_annotations(base):
            return True
    return False
