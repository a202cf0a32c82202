import pytest

from tests.support.hash_server import serving_hashes


@pytest.fixture(scope="module")
def url():
    with serving_hashes() as url:
        yield url
