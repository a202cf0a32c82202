import subprocess
import sys
from zipfile import ZipFile

from hatchling.builders.wheel import WheelBuilder

from tests.support.schemas import ROOT


def test_the_wheel_holds_every_package_the_default_config_and_the_page(tmp_path):
    [path] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    packages = {init.parent.name for init in ROOT.glob("*/__init__.py")} - {"benchmarks"}
    with ZipFile(path) as wheel:
        assert {f"{package}/__init__.py" for package in packages} <= set(wheel.namelist())
        assert wheel.read("treeserve/local.yaml") == (ROOT / "configs/local.yaml").read_bytes()
        assert "deployments/page/index.html" in wheel.namelist()


def test_the_command_line_and_the_router_import_no_engine():
    code = "import sys, treeserve.cli, treeserve.server, deployments.app; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "deployments.router.router" in modules
    assert not {"torch", "vllm"} & set(modules)
