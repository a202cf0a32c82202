"""The SCHEMA argument: a JSON or YAML file, or a pydantic model."""

import importlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from pydantic import BaseModel

from treeserve.files.table import FileError
from treeserve_client.wire.errors import quote
from treeserve_client.wire.json_input import parse_json
from treeserve_client.wire.limits import MAX_BODY_BYTES

_CLASS = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")
_YAML_TAG = "tag:yaml.org,2002:"
# Beside its text, so that a schema also has at most a million values.
_BYTES_PER_VALUE = 16


def load_schema(argument: str) -> Any:
    """Raises `FileError` or `InvalidRequestError`, with a message that follows the argument."""
    path = Path(argument)
    if not path.exists() and (match := _CLASS.fullmatch(argument)):
        return _load_model(*match.groups())
    if not path.exists():
        raise FileError("does not exist")
    if path.suffix == ".py":
        raise FileError(f"name its pydantic model too, as in {argument}:Ticket")
    if not (data := path.read_bytes()).strip():
        raise FileError("is empty")
    if path.suffix.lower() in (".yaml", ".yml"):
        return _parse_yaml(data)
    return parse_json(data, "the schema")


def locate_schema(argument: str) -> Path:
    """Its file, which no output may replace."""
    match = _CLASS.fullmatch(argument)
    return Path(match[1] if match else argument)


class _Loader(yaml.SafeLoader):
    """Has only JSON's types. In YAML 1.1, `no` is false, `1:30` is 90 and `010` is 8."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._num_bytes, self._sizes = 0, dict[yaml.Node, int]()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Counts an alias as all that it stands for, which a few lines can make gigabytes."""
        before, is_alias = self._num_bytes, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if not is_alias:
            text = node.value if isinstance(node, yaml.ScalarNode) else ""
            self._num_bytes += _BYTES_PER_VALUE + len(text)
            self._sizes[node] = self._num_bytes - before
        elif node in self._sizes:
            self._num_bytes += self._sizes[node]
        else:
            raise ValueError("an alias stands within its own anchor")
        if self._num_bytes > MAX_BODY_BYTES:
            raise FileError("the schema is too large once its aliases are written out")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, keys = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in keys:
                problem = "a key is not text, or appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            keys.add(key.value)
            if key.tag != f"{_YAML_TAG}merge":
                key.tag = f"{_YAML_TAG}str"
        return node


for _name, _pattern in {
    "null": "null|Null|NULL|~|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?((0|[1-9]\d*)(\.\d+)?|\.\d+)([eE][-+]?\d+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(_YAML_TAG + _name, re.compile(f"({_pattern})$"), None)


def _parse_yaml(data: bytes) -> Any:
    try:
        return json.loads(json.dumps(yaml.load(data, _Loader), ensure_ascii=False))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise FileError(f"the schema is not valid YAML: {line}{error.problem}") from None
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise FileError(f"the schema is not YAML that JSON can hold: {error}") from None


def _load_model(module_name: str, class_name: str) -> dict[str, Any]:
    is_file = module_name.endswith(".py")
    with _running_users_code(Path(module_name).parent if is_file else Path()):
        found: Any = _import_file(module_name) if is_file else importlib.import_module(module_name)
        for name in class_name.split("."):
            found = getattr(found, name, None)
        if isinstance(found, type) and issubclass(found, BaseModel):
            return found.model_json_schema()
    raise FileError(f"has no pydantic model named {quote(class_name)}")


def _import_file(path: str) -> ModuleType:
    """Under a name of its own, as the file may be called decision.py."""
    spec = importlib.util.spec_from_file_location("_treeserve_schema", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _running_users_code(folder: Path) -> Iterator[None]:
    """Its folder must not hide what is imported later, nor its prints land among the rows."""
    sys.path[:], before = [str(folder.resolve()), *sys.path], [*sys.path]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise FileError(f"cannot be loaded: {type(error).__name__}: {error}") from None
    finally:
        sys.path[:] = before
