import re
from pathlib import Path


def test_a_start_prints_its_progress_and_keeps_the_rest_in_the_logs(server):
    start = server.output.read_text().partition("treeserve is ready at")[0]
    starting, where, loading, *warnings = start.splitlines()
    assert starting == "treeserve: starting Ray"
    assert loading.startswith("treeserve: loading the target model, ")
    assert [line for line in warnings if not line.startswith("treeserve: target: ")] == []
    logs = Path(re.fullmatch("treeserve: the logs are in (.+); --verbose .*", where)[1])
    assert any("Scoring with the tree pass" in log.read_text() for log in logs.glob("worker-*"))
