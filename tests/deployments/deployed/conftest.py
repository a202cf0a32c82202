"""One Ray cluster for this folder's tests: a tiny model on separate ranks, and its drafter."""

import pytest
import torch

from tests.support.cluster import App, model_args, running_cluster, target_args
from tests.support.generation import TREE, completion, count_drafts
from tests.support.servers import wait_for


@pytest.fixture(scope="package")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def model(tiny_model):
    return tiny_model("qwen3")


@pytest.fixture(scope="package")
def adapted(model, tmp_path_factory):
    return model.adapt(tmp_path_factory.mktemp("adapter"), seed=0)


@pytest.fixture(scope="package")
def app(cluster, model, tiny_drafter, adapted):
    # Two ranks cannot share a card, so a single GPU runs one, as a Ray actor all the same.
    num_cards = torch.cuda.device_count()
    ranks = (
        {"distributed_executor_backend": "ray"} if num_cards == 1 else {"tensor_parallel_size": 2}
    )
    target = target_args(model, **ranks) | ({"num_gpus": 0.6} if num_cards > 1 else {})
    if not num_cards:  # on a GPU, LoRA does not run in float32
        target["adapters"] = {"legal": adapted.path}
    app = App("treeserve", cluster.port)
    app.deploy(
        {"target": target, "draft": model_args(tiny_drafter), "speculation": TREE.model_dump()}
    )
    # The first generation sends for a drafter, and does not wait for it.
    wait_for(lambda: count_drafts(app.complete(completion()))[0])
    return app
