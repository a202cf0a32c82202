"""The files for running a server. Two clusters' tests hold the dashboard to their metrics."""

import re
import tomllib
from importlib import metadata

import pytest
import yaml

from tests.support.dashboard import (
    DASHBOARD,
    ENGINE_ROWS,
    ROUTER_ROWS,
    find_selectors,
    list_queries,
)
from tests.support.schemas import ROOT


@pytest.mark.parametrize(("row", "expression", "legend"), list(list_queries()))
def test_a_cluster_checks_every_name_and_label_of_a_query(row, expression, legend):
    selectors = list(find_selectors(expression))
    assert row in ROUTER_ROWS + ENGINE_ROWS
    assert [name for name, _ in selectors] == re.findall(r"ray_\w+", expression) != []
    for name, labels in selectors:
        assert {"application", *re.findall(r"{{(\w+)}}", legend)} <= labels
        assert ("le" in labels) == name.endswith("_bucket")


def test_the_dashboards_variable_comes_from_a_metric_that_is_checked():
    [query] = [v["query"] for v in DASHBOARD["templating"]["list"] if v["type"] == "query"]
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    checked = dict(s for _, expression, _ in list_queries() for s in find_selectors(expression))
    assert label in checked[name]


def test_every_kuberay_container_gets_the_hubs_token_if_there_is_one():
    cluster = yaml.safe_load((ROOT / "configs/rayservice.yaml").read_text())["spec"][
        "rayClusterConfig"
    ]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        [container] = group["template"]["spec"]["containers"]
        [token] = [variable for variable in container["env"] if variable["name"] == "HF_TOKEN"]
        assert token["valueFrom"]["secretKeyRef"]["optional"] is True


def test_kuberay_is_told_to_make_rays_token():
    service = yaml.safe_load((ROOT / "configs/rayservice.yaml").read_text())
    cluster = service["spec"]["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"}
    # KubeRay refuses that without a version.
    assert cluster["rayVersion"] == metadata.version("ray")


def test_the_image_is_given_every_file_of_the_wheel():
    given = {
        ROOT / name for name in re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text())
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    roots = [
        ROOT / name
        for name in project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    ]
    linked = [path.resolve() for root in roots for path in root.rglob("*") if path.is_symlink()]
    assert all(given & {path, *path.parents} for path in [*roots, *linked])
    assert all(path.exists() for path in given)
