"""One Ray cluster for this folder's tests: a real embedder, and hashes for the other models."""

import pytest

from tests.support.cluster import HASH_APP, App, hash_args, running_cluster
from treeserve.local import DEFAULT_EMBEDDER


@pytest.fixture(scope="package")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def deployed_app(cluster, hash_model):
    app = App("treeserve", cluster.port, HASH_APP, prefix="/under")
    args = {
        "target": hash_args(hash_model, name="tiny", num_replicas=2),
        "draft": hash_args(hash_model),
        "embedder": {"model": DEFAULT_EMBEDDER},
        "router": {"max_queued_tokens": 1_000_000},
        "cors_origins": ["https://app.example"],
    }
    app.deploy(args, [{"name": "Target", "health_check_timeout_s": 3}])
    return app


@pytest.fixture
def app(deployed_app):
    """With the replicas that an earlier test killed replaced."""
    deployed_app.wait_until_running()
    return deployed_app
