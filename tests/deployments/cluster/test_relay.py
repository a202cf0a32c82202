import logging
from types import SimpleNamespace

from ray import serve

from deployments.cluster.relay import collecting_warnings, send_warnings


def test_each_warning_arrives_once_as_one_line_with_its_role(monkeypatch):
    logger = logging.getLogger("treeserve")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(serve, "get_replica_context", lambda: SimpleNamespace(deployment="Draft"))
    with collecting_warnings() as read_warnings:
        send_warnings()
        assert read_warnings() == []
        logger.warning("The window is %s\ntokens.", 8)
        logger.error("A call failed.", exc_info=ValueError("a caller's text"))
        assert read_warnings() == ["draft: The window is 8 tokens.", "draft: A call failed."]
        assert read_warnings() == []
