import re
import subprocess
import sys
from collections import Counter
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support.command import one_line, treeserve
from tests.support.schemas import ROOT


def test_the_wheel_holds_every_package_the_default_config_and_the_page(tmp_path):
    [path] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    packages = {init.parent.name for init in ROOT.glob("*/__init__.py")} - {"benchmarks"}
    with ZipFile(path) as wheel:
        assert {f"{package}/__init__.py" for package in packages} <= set(wheel.namelist())
        assert wheel.read("treeserve/local.yaml") == (ROOT / "configs/local.yaml").read_bytes()
        assert {"deployments/page/index.html", "_treeserve_shadowing.py"} <= set(wheel.namelist())


def test_the_command_line_and_the_router_import_no_engine():
    code = "import sys, treeserve.cli, treeserve.server, deployments.app; print(*sys.modules)"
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
    sources = [path for init in ROOT.glob("*/__init__.py") for path in init.parent.rglob("*.py")]
    texts = [path.read_text() for path in sources if "benchmarks" not in path.parts]
    names = Counter(name for text in texts for name in re.findall(r"(?m)^class ([A-Z]\w*)", text))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
