"""Files that a release wrote open whole, and mean what they did."""

import shutil
from pathlib import Path

import pytest

from tests.support.command import treeserve
from tests.support.hash_server import serving_hashes

GUARANTEES = "--calibration profile.json --coverage 0.8 --max-error 0.3 --error-scope decision"
OPTIONS = "--instructions Strictly. --permutations 2"
PLAIN = "--layout question --truncate ends"


@pytest.fixture(scope="module")
def url():
    with serving_hashes() as url:
        yield url


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "79aa80d", tmp_path / "release")


def decide(folder, url, options):
    arguments = f"decide schema.json new.csv {options} --url {url}"
    process = treeserve(*arguments.split(), cwd=folder)
    assert process.returncode == 0, process.stderr


def test_a_profile_gives_the_answers_that_it_gave(folder, url):
    decide(folder, url, f"-o out.csv {OPTIONS} {GUARANTEES}")
    assert (folder / "out.csv").read_bytes() == (folder / "calibrated.whole.csv").read_bytes()


@pytest.mark.parametrize(
    ("name", "options"), [("plain", PLAIN), ("calibrated", f"{OPTIONS} {GUARANTEES}")]
)
def test_an_interrupted_job_ends_as_it_would_have(folder, url, name, options):
    output, whole = folder / f"{name}.csv", (folder / f"{name}.whole.csv").read_bytes()
    assert 1 < output.read_bytes().count(b"\n") < whole.count(b"\n")
    decide(folder, url, f"-o {output.name} {options}")
    assert output.read_bytes() == whole
