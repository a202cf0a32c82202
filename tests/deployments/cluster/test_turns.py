import pytest
import ray

from deployments.cluster.turns import taking_turns
from tests.support.cluster import leave_cluster
from treeserve.serve.cluster import start_local_ray


@pytest.fixture
def two_cards(monkeypatch):
    """Ray only counts them."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    start_local_ray(num_cpus=1, num_gpus=2)
    yield
    leave_cluster()


def test_engines_on_one_card_start_in_turn_and_on_two_together(two_cards):
    @ray.remote(num_cpus=0)
    class Starter:
        def begin(self):
            self.turn = taking_turns(shares_card=True)
            self.turn.__enter__()

        def end(self):
            self.turn.__exit__(None, None, None)

        def card(self):
            return ray.get_gpu_ids()

    first, apart, beside = (Starter.options(num_gpus=share).remote() for share in (0.7, 0.8, 0.3))
    with_actor_ranks = Starter.remote()
    cards = ray.get([starter.card.remote() for starter in (first, apart, beside, with_actor_ranks)])
    assert cards[0] == cards[2] != cards[1]

    ray.get([first.begin.remote(), apart.begin.remote()])
    waiting = [beside.begin.remote(), with_actor_ranks.begin.remote()]
    assert ray.wait(waiting, timeout=1)[0] == []
    first.end.remote()
    assert ray.wait(waiting)[0] == waiting[:1]
    for starter in (beside, apart):
        starter.end.remote()
    ray.get(waiting)
