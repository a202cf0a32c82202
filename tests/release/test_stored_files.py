"""Files that a release wrote open whole, and mean what they did."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

OPTIONS = "--instructions Strictly. --permutations 2 --calibration profile.json --coverage 0.8"
# By the output that the release left unfinished. Its twin, such as plain.whole.csv, it finished.
WITH_PROFILES = {
    "79aa80d/calibrated.csv": f"new.csv {OPTIONS} --max-error 0.3 --error-scope decision",
    "30bfa8f/calibrated.csv": f"new.csv {OPTIONS} --max-error 0.7",
    "30bfa8f/embedded.csv": "new.csv --calibration embedder-profile.json --cascade",
}
JOBS = WITH_PROFILES | {
    "79aa80d/plain.csv": "new.csv --layout question --truncate ends",
    "30bfa8f/plain.csv": "long.csv --truncate ends",
    "30bfa8f/journal.parquet": "long.csv --truncate head --probabilities",
}


def unpack(job):
    """Copies its release's files to the current folder, and gives the output's name."""
    release, name = job.split("/")
    shutil.copytree(Path(__file__).parent / release, ".", dirs_exist_ok=True)
    return name


def assert_whole(name, released):
    read = pq.read_table if name.endswith(".parquet") else Path.read_bytes
    assert read(Path(name)) == read(Path(released.replace(".", ".whole.")))


@pytest.mark.parametrize("job", WITH_PROFILES)
def test_a_profile_gives_the_answers_that_it_gave(run, job):
    name = unpack(job)
    run(f"decide schema.json {JOBS[job]} -o out.csv")
    assert_whole("out.csv", name)


@pytest.mark.parametrize("job", JOBS)
def test_an_interrupted_job_ends_as_it_would_have(run, service, job):
    name = unpack(job)
    run(f"decide schema.json {JOBS[job]} -o {name}")
    assert len(service.contexts) == 24
    assert_whole(name, name)
