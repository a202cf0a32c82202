import os

import pytest
from vllm.platforms import current_platform

from treepass.config import environment
from treeserve.environment import starting_engine


def test_overlapping_starts_keep_their_variables_and_leave_none(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "RAY_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES") or "0")
    before = dict(os.environ)
    first, second = starting_engine(None), starting_engine(None)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
        assert "RAY_AUTH_TOKEN" not in os.environ
    assert dict(os.environ) == before


def test_a_device_that_vllm_has_not_taken_is_refused(monkeypatch):
    monkeypatch.setattr(environment, "measure_cards", lambda: [2**30])
    other = "gpu" if current_platform.is_cpu() else "cpu"
    with pytest.raises(RuntimeError, match=f"device is {other}, but .* already imported vLLM"):
        starting_engine(other).__enter__()
