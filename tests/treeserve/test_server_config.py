from pathlib import Path

import pytest

from deployments.config import ConfigError
from tests.support.schemas import ROOT
from treepass import cards
from treeserve.server_config import load_config, load_default_config

CONFIGS = Path(__file__).parents[2] / "configs"

LOCAL = (ROOT / "configs/local.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Input should be a valid dictionary"),
        ("a: [", "expected the node content"),
        ("applications: []", "applications: there are none"),
        (LOCAL.replace("http_options", "http_optoins"), "http_optoins: unknown key"),
        (LOCAL.replace("port", "prot", 1), "http_options.prot: unknown key"),
        (LOCAL.replace("args", "arguments"), r"applications\[\].arguments: unknown key"),
        (LOCAL.replace("model:", "modle:"), "target.model: Field required; target.modle: unknown"),
    ],
    ids=range(7),
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"bad.yaml: .*{message}"):
        load_config(tmp_path / "bad.yaml")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


def test_the_host_is_loopback_unless_the_config_names_one(tmp_path):
    (tmp_path / "config.yaml").write_text(LOCAL.replace("host: 127.0.0.1", ""))
    assert load_config(tmp_path / "config.yaml").http_options.host == "127.0.0.1"


def test_another_model_leaves_the_configs_drafter_and_parsers_behind():
    [application] = load_config(CONFIGS / "gpu.yaml", model="other").applications
    target = {"model": "other", "num_gpus": 0.78, "engine_args": {"max_model_len": 16384}}
    embedder = {"model": "sentence-transformers/all-MiniLM-L6-v2", "num_gpus": 0.02}
    assert application.args == {"target": target, "embedder": embedder}


def test_the_device_holds_for_every_model():
    [application] = load_config(CONFIGS / "gpu.yaml", device="cpu").applications
    assert [section["num_gpus"] for section in application.args.values()] == [0, 0, 0]


@pytest.mark.parametrize(
    ("gibibytes", "device", "has_drafter"),
    [([], None, True), ([8], None, False), ([8], "cpu", True), ([8, 24], None, True)],
)
def test_the_default_leaves_its_drafter_off_a_small_card(
    monkeypatch, capsys, gibibytes, device, has_drafter
):
    monkeypatch.setattr(cards, "_measure_cards", lambda: [size * 2**30 for size in gibibytes])
    [application] = load_default_config(device=device).applications
    assert ("draft" in application.args) == has_drafter
    assert ("without the drafter" in capsys.readouterr().err) != has_drafter
