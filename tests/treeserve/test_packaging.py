import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from email import message_from_bytes
from importlib import import_module
from zipfile import ZipFile

import pytest

from tests.support.command import one_line, treeserve
from tests.support.hash_server import serving_hashes
from tests.support.schemas import ROOT
from tests.support.servers import SCRIPTS

PACKAGES = [
    init.parent
    for init in [*ROOT.glob("*/__init__.py"), *ROOT.glob("client/*/__init__.py")]
    if init.parent.name != "benchmarks"
]
CLIENT_PACKAGES = {"treeserve_client", "treeserve_client.wire"}
VERSION = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]["version"]
# This environment has the other packages, so whatever else is wanted cannot be had.
NO_INDEX = ["--no-index", "--no-build-isolation"]


def run(*command, cwd=None, **environment):
    process = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr


def uv(*arguments, python=sys.executable, **keys):
    return run(SCRIPTS / "uv", *arguments, "--python", python, **keys)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of what a build reads."""
    folder = tmp_path_factory.mktemp("source") / "a checkout"
    for source in [ROOT / "client", ROOT / "configs", *(p for p in PACKAGES if p.parent == ROOT)]:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, folder / source.name, symlinks=True, ignore=ignore)
    for source in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(source, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(checkout, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    uv("build", *NO_INDEX, "-o", folder := tmp_path_factory.mktemp("built"), cwd=checkout)
    return folder


@pytest.fixture(scope="module")
def released(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    uv("build", *NO_INDEX, "--all-packages", "-o", folder, cwd=checkout, TREESERVE_RELEASE="1")
    return folder


def read_wheel(folder, name):
    """Its packages and its requirements."""
    with ZipFile(folder / f"{name}-{VERSION}-py3-none-any.whl") as wheel:
        metadata = message_from_bytes(wheel.read(f"{name}-{VERSION}.dist-info/METADATA"))
        packages = {path.split("/")[0] for path in wheel.namelist() if path.endswith("__init__.py")}
    return packages, set(metadata.get_all("Requires-Dist"))


def test_the_wheel_holds_the_default_config_and_the_page(built):
    with ZipFile(*built.glob("*.whl")) as wheel:
        assert (
            wheel.read("treeserve/serve/local.yaml") == (ROOT / "configs/local.yaml").read_bytes()
        )
        assert {"deployments/page/index.html", "_treeserve_shadowing.py"} <= set(wheel.namelist())


def test_a_release_has_two_wheels_and_any_other_build_needs_only_one(built, released):
    server_packages, server_needs = read_wheel(released, "treeserve")
    client_packages, client_needs = read_wheel(released, "treeserve_client")
    packages, needs = read_wheel(built, "treeserve")
    assert packages == {package.name for package in PACKAGES}
    assert (client_packages, server_packages) == (CLIENT_PACKAGES, packages - CLIENT_PACKAGES)
    assert server_needs - needs == {f"treeserve-client=={VERSION}"}
    assert client_needs <= needs


def plan_with_pip(source, folder):
    """What it would install, by name."""
    report = folder / "report.json"
    install = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-cache-dir", *NO_INDEX]
    run(*install, "--report", report, source, cwd=folder, PIP_CONFIG_FILE=os.devnull)
    return {item["metadata"]["name"]: item for item in json.loads(report.read_text())["install"]}


def test_pip_takes_the_client_from_the_checkout(checkout, tmp_path):
    client = plan_with_pip(checkout, tmp_path)["treeserve-client"]
    assert client["download_info"]["url"] == (checkout / "client").as_uri()


def test_pip_takes_the_client_from_the_same_commit(checkout, tmp_path):
    """And not from its own clone, which would be gone when it reused the wheel."""
    plan = plan_with_pip(f"git+{checkout.as_uri()}", tmp_path)
    server, client = (plan[name]["download_info"] for name in ("treeserve", "treeserve-client"))
    assert client["url"] == f"file://localhost{checkout}"
    assert client["subdirectory"] == "client"
    assert client["vcs_info"]["commit_id"] == server["vcs_info"]["commit_id"]


@pytest.mark.parametrize(
    ("origin", "is_named"),
    [
        ("ssh://git@example.com/repo", True),
        ("https://token@example.com/repo", False),
        ("https://me:token@example.com/repo", False),
    ],
)
def test_a_secret_in_a_repositorys_url_stays_out_of_the_wheel(checkout, tmp_path, origin, is_named):
    run("git", "clone", checkout, clone := tmp_path / "pip-req-build-1")
    run("git", "remote", "set-url", "origin", origin, cwd=clone)
    uv("build", *NO_INDEX, "--wheel", "-o", tmp_path, cwd=clone)
    packages, needs = read_wheel(tmp_path, "treeserve")
    assert any("example.com" in need for need in needs) == is_named
    assert packages.isdisjoint(CLIENT_PACKAGES) == is_named


def test_uv_installs_from_a_git_url_or_the_sdist_without_an_index(checkout, built, tmp_path):
    install = ["pip", "install", "--dry-run", "--no-cache", *NO_INDEX]
    url, [sdist] = f"git+{checkout.as_uri()}", built.glob("*.tar.gz")
    assert re.search(r"\+ treeserve-client @ git\+file:.*=client", uv(*install, url, cwd=tmp_path))
    assert "treeserve-client" not in uv(*install, sdist, cwd=tmp_path)


def test_the_client_alone_is_small_and_talks_to_a_server(checkout, tmp_path):
    uv("venv", venv := tmp_path / "venv", cwd=tmp_path)
    source, python = f"git+{checkout.as_uri()}#subdirectory=client", venv / "bin/python"
    uv("pip", "install", source, python=python, cwd=tmp_path)
    assert sum(path.lstat().st_size for path in venv.rglob("*")) < 100e6
    code = """if True:
        import sys
        from treeserve_client import Client
        [answer] = Client(sys.argv[1]).decide({"kind": {"const": "a"}}, [{"id": 1}], progress=True)
        print(answer.value)"""
    with serving_hashes() as url:
        assert run(python, "-I", "-c", code, url).startswith("{'kind': 'a'}")


def test_both_distributions_export_the_clients_names():
    server, client = map(import_module, ["treeserve", "treeserve_client"])
    assert all(getattr(server, name) is getattr(client, name) for name in client.__all__)
    assert set(client.__all__) <= set(server.__all__)


def test_the_command_line_and_the_router_import_no_engine():
    names = "treeserve.commands.cli, treeserve.serve.server, deployments.app"
    code = f"import sys, {names}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "deployments.router.router" in modules
    assert not {"torch", "vllm"} & set(modules)


def run_beside(folder, own_file, code):
    """Runs `code` in a project that has `own_file`."""
    (folder / own_file).parent.mkdir(exist_ok=True)
    (folder / own_file).touch()
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("own_file", "module", "culprit"),
    [
        ("decision/__init__.py", "treeserve", "decision"),
        ("decision/__init__.py", "deployments.app", "decision"),
        ("speculative.py", "treeserve", "speculative.py"),
    ],
)
def test_a_users_package_that_hides_ours_is_named(tmp_path, own_file, module, culprit):
    last_line = run_beside(tmp_path, own_file, f"import {module}").stderr.splitlines()[-1]
    assert f"{tmp_path / culprit} hides treeserve's own package" in last_line
    assert "Rename it" in last_line


@pytest.mark.parametrize("own_file", ["deployments/__init__.py", "decision/notes.txt"])
def test_a_folder_that_hides_nothing_from_the_client_is_left_alone(tmp_path, own_file):
    assert run_beside(tmp_path, own_file, "from treeserve import Client").returncode == 0


def test_the_server_names_a_package_that_only_its_workers_would_find(tmp_path):
    run_beside(tmp_path, "deployments/__init__.py", "")
    assert f"{tmp_path / 'deployments'} hides" in one_line(treeserve("serve", cwd=tmp_path), 1)


def test_no_two_classes_share_a_name():
    texts = [path.read_text() for package in PACKAGES for path in package.rglob("*.py")]
    names = Counter(name for text in texts for name in re.findall(r"(?m)^class ([A-Z]\w*)", text))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
