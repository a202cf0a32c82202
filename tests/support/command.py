import subprocess

from tests.support.servers import SCRIPTS


def treeserve(*arguments, **options):
    command = [SCRIPTS / "treeserve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)


def one_line(process, status=2):
    """All that a failed command said."""
    assert process.returncode == status, process.stderr
    [line] = process.stderr.splitlines()
    return line
