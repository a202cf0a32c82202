import csv
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from collections import Counter
from importlib import import_module
from pathlib import Path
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
# This environment has the build's tools, and treeserve's dependencies.
NO_INDEX = ["--no-index", "--no-build-isolation"]


def run(*command, cwd):
    environment = os.environ | {"PIP_CONFIG_FILE": os.devnull}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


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
def wheels(checkout, tmp_path_factory):
    """By name. uv builds each from its sdist."""
    folder = tmp_path_factory.mktemp("dist")
    options = [*NO_INDEX, "--all-packages", "--python", sys.executable]
    run(SCRIPTS / "uv", "build", *options, "-o", folder, cwd=checkout)
    return {path.name.split("-")[0]: path for path in folder.glob("*.whl")}


@pytest.fixture(scope="module")
def url():
    with serving_hashes() as url:
        yield url


def test_the_two_distributions_are_in_step():
    full, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert client["version"] == full["version"]
    assert set(client["dependencies"]) <= set(full["dependencies"])


def read_files(wheel):
    with ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info" not in name}


def test_the_full_wheel_holds_the_clients_and_all_that_the_server_reads(wheels):
    full, client = read_files(wheels["treeserve"]), read_files(wheels["treeserve_client"])
    at_the_top = {"_treeserve_shadowing.py", *(package.name for package in PACKAGES)}
    assert {name.split("/")[0] for name in full} == at_the_top
    assert client == {name: full[name] for name in full if name.startswith("treeserve_client/")}
    assert full["treeserve/serve/local.yaml"] == (ROOT / "configs/local.yaml").read_bytes()
    assert "deployments/page/index.html" in full


def borrow_dependencies(folder):
    """Makes a new environment that finds this one's packages, but not the checkout."""
    venv.create(folder, symlinks=True)
    [site_packages] = folder.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_install_labels_a_file(checkout, wheels, url, tmp_path, installer, source):
    scripts = borrow_dependencies(tmp_path / "venv")
    install = {
        "pip": [scripts / "python", "-m", "pip", "install", "--ignore-installed", "--no-compile"],
        "uv": [SCRIPTS / "uv", "pip", "install", "--python", scripts / "python"],
    }[installer]
    requirement = wheels["treeserve"] if source == "wheel" else f"git+{checkout.as_uri()}"
    run(*install, *NO_INDEX, "--no-deps", "--no-cache-dir", requirement, cwd=tmp_path)

    example = [ROOT / "examples/tickets.schema.json", ROOT / "examples/tickets.csv"]
    output = run(scripts / "treeserve", "decide", *example, "--url", url, cwd=tmp_path)
    rows = list(csv.DictReader(output.splitlines()))
    assert len(rows) == 3
    assert all(row["category"] and not row["error"] for row in rows)


def test_an_editable_install_reads_the_client_from_the_checkout(tmp_path):
    code = "import treeserve_client; print(treeserve_client.__path__[0])"
    found = run(sys.executable, "-c", code, cwd=tmp_path)
    assert Path(found.strip()) == ROOT / "client/treeserve_client"


def test_the_client_alone_is_small_and_decides(wheels, url, tmp_path):
    venv.create(folder := tmp_path / "venv", symlinks=True)
    python = folder / "bin/python"
    install = [SCRIPTS / "uv", "pip", "install", "--python", python]
    run(*install, wheels["treeserve_client"], cwd=tmp_path)
    assert sum(path.lstat().st_size for path in folder.rglob("*")) < 30e6
    code = """if True:
        import sys
        from importlib.util import find_spec
        assert not any(map(find_spec, ["numpy", "pandas", "polars", "pyarrow", "PIL", "decision"]))
        from treeserve_client import Client
        [answer] = Client(sys.argv[1]).decide({"kind": {"const": "a"}}, [{"id": 1}], progress=True)
        print(answer.value)"""
    assert run(python, "-I", "-c", code, url, cwd=tmp_path).startswith("{'kind': 'a'}")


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
