from types import SimpleNamespace

from vllm import SamplingParams

from tests.support.engines import random_query
from treepass.messages.payload import tree_params
from treepass.scheduler.tree import _estimate_decisions


def test_decisions_size_a_step_with_or_without_a_prefix_and_generations_do_not():
    params = [tree_params(random_query(0), 30), tree_params(random_query(0)), SamplingParams()]
    requests = [SimpleNamespace(sampling_params=own, num_tokens=100) for own in params]
    assert _estimate_decisions(requests) == [70, 100]
