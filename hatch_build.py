"""Tells an installer where treeserve-client is. No index has it, and pip ignores uv's sources."""

import os
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

_CLIENT = "treeserve-client"
_PIP_FOLDER = re.compile(r"pip-(req-build|install|wheel|download)-\w+")


class RequireClient(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        if os.environ.get("TREESERVE_RELEASE") == "1":
            client = [f"{_CLIENT}=={metadata['version']}"]
        elif url := _locate_client(root):
            client = [f"{_CLIENT} @ {url}"]
        else:
            client = _read_client(root)["project"]["dependencies"]
        metadata["dependencies"] = [*client, *self.config["dependencies"]]


class CarryClient(BuildHookInterface):  # type: ignore[type-arg]
    """Where no URL would outlast the build, the wheel holds the client's packages itself."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        client, requirements = _read_client(Path(self.root)), self.metadata.core.dependencies
        required = next((own for own in requirements if own.startswith(_CLIENT)), "")
        if self.target_name == "sdist" and "@" in required:
            # Its wheel is built elsewhere, with the requirements that are written here.
            requirements.remove(required)
            requirements += client["project"]["dependencies"]
        elif self.target_name == "wheel" and not required:
            packages = client["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
            build_data["force_include"] |= {f"client/{name}": name for name in packages}


def _locate_client(root: Path) -> str | None:
    if not any(_PIP_FOLDER.fullmatch(folder.name) for folder in (root, root.parent)):
        return (root / "client").as_uri()
    # pip deletes its own copy of a repository, but may keep the wheel for another install.
    if not (root / ".git").exists():
        return None
    origin, commit = _git(root, "config", "remote.origin.url"), _git(root, "rev-parse", "HEAD")
    parts = urlsplit(origin)
    has_secret = parts.password or (parts.username and parts.scheme != "ssh")
    if has_secret or not parts.scheme:
        return None
    # An older pip refuses a requirement's URL that has no host.
    url = parts._replace(netloc=parts.netloc or "localhost").geturl().replace(" ", "%20")
    return f"git+{url}@{commit}#subdirectory=client"


def _git(root: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()


def _read_client(root: Path) -> dict[str, Any]:
    return tomllib.loads((root / "client/pyproject.toml").read_text())
