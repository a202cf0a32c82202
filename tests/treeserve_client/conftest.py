import pytest

from tests.support.hash_server import serving_hashes
from treeserve_client import retries


@pytest.fixture(scope="module")
def url():
    with serving_hashes() as url:
        yield url


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr(retries, "_MAX_WAIT_S", 0)
