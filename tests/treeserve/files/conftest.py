import json
import signal
import sys
from types import SimpleNamespace

import pytest

from tests.support.hash_server import HashService, serving_hashes
from tests.support.hashes import HashEmbedder
from treeserve.commands.cli import main

SCHEMA = {
    "team": {"choices": ["billing", "technical"]},
    "stars": {"type": "integer", "minimum": 1, "maximum": 3},
}


class RecordingService(HashService):
    async def decide(self, request):
        self.requests.append(request)
        return await super().decide(request)

    @property
    def contexts(self):
        """Of the last command."""
        return [own for request in self.requests for own in request.contexts]


@pytest.fixture(scope="module")
def service():
    service = RecordingService(HashEmbedder())
    with serving_hashes(service) as service.url:
        yield service


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREESERVE_CACHE_DIR", str(tmp_path / ".cache"))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return tmp_path


@pytest.fixture
def run(service, folder, monkeypatch, capfd):
    """Runs the command in this process. `more` are arguments that have spaces."""

    def run(arguments, *more, status=0, cause=None):
        service.requests = []
        capfd.readouterr()
        argv = ["treeserve", *arguments.split(), *more, "--url", service.url]
        monkeypatch.setattr(sys, "argv", argv)
        with pytest.raises(SystemExit) as caught:
            main()
        out, err = capfd.readouterr()
        assert (caught.value.code or 0) == status, err
        if cause:  # a progress bar may come before it
            assert cause in err.splitlines()[-1]
        else:
            assert status != 2 or len(err.splitlines()) == 1
        return SimpleNamespace(out=out, err=err)

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def decide(run, folder):
    """Gives the rows, from an input of any format."""

    def decide(arguments, *more, status=0):
        run(f"decide schema.json {arguments} -o rows.json --overwrite", *more, status=status)
        return json.loads((folder / "rows.json").read_text())

    return decide
