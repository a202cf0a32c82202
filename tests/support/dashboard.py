"""The Grafana dashboard's queries, held against what a cluster exports."""

import json
import os
import re
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.schemas import ROOT
from tests.support.servers import wait_for

DASHBOARD = json.loads((ROOT / "configs/monitoring/dashboard.json").read_text())
# Between them, two clusters export every metric.
ROUTER_ROWS, ENGINE_ROWS = ("Traffic", "Drift"), ("Engines", "Generation")


def list_queries():
    """Each as its row, its expression and its legend."""
    for panel in DASHBOARD["panels"]:
        if panel["type"] == "row":
            row = panel["title"]
        for target in panel.get("targets", []):
            yield row, target["expr"], target["legendFormat"]


def find_selectors(expression):
    """Each metric, with the labels that the query needs it to have."""
    groups = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression)))
    for name, matchers in re.findall(r"(\w+)\{(.*?)\}", expression):
        yield name, {*groups, *re.findall(r"(\w+)[=!]", matchers)}


def list_exported(cluster):
    """Each metric with each of its labels. To Prometheus, an empty label is none."""
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    response = httpx.get(
        f"http://127.0.0.1:{cluster.metrics_port}/metrics", headers=token, timeout=60
    )
    families = text_string_to_metric_families(response.raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    return {(s.name, label) for s in samples for label, value in s.labels.items() if value}


def check_rows(cluster, rows):
    wanted = {
        (name, label)
        for row, expression, _ in list_queries()
        if row in rows
        for name, labels in find_selectors(expression)
        for label in labels
    }
    with suppress(AssertionError):  # the next line says what is missing
        wait_for(lambda: wanted <= list_exported(cluster), seconds=60)
    assert wanted - list_exported(cluster) == set()
