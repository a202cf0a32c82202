from pathlib import Path

import pytest
import yaml

from deployments.config import AppConfig, ConfigError
from tests.support.schemas import ROOT
from tests.support.servers import write_config
from treepass.config import cards
from treeserve.serve.config import load_config

CONFIGS = Path(__file__).parents[2] / "configs"

LOCAL = (ROOT / "configs/local.yaml").read_text()
WITH_KEY = LOCAL.replace(
    "    args:", "    runtime_env: {env_vars: {TREESERVE_API_KEY: k}}\n    args:"
)


def write(folder, text):
    (folder / "config.yaml").write_text(text)
    return folder / "config.yaml"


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
    path = write(tmp_path, LOCAL.replace("host: 127.0.0.1", ""))
    assert load_config(path).http_options.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("text", "host", "key", "is_open"),
    [
        (LOCAL, "0.0.0.0", None, True),
        (LOCAL, "::", None, True),
        (LOCAL, "models.example", None, True),
        (LOCAL.replace("127.0.0.1", "0.0.0.0"), None, None, True),
        (LOCAL, "0.0.0.0", "k", False),
        (WITH_KEY, "0.0.0.0", None, False),
        *((LOCAL, host, None, False) for host in ("127.0.0.2", "::1", "localhost")),
    ],
    ids=range(9),
)
def test_a_host_beyond_loopback_needs_a_key_or_the_choice_to_go_without(
    tmp_path, monkeypatch, text, host, key, is_open
):
    monkeypatch.delenv("TREESERVE_API_KEY", raising=False)
    if key:
        monkeypatch.setenv("TREESERVE_API_KEY", key)
    path = write(tmp_path, text)
    if is_open:
        with pytest.raises(ConfigError, match=r"Set TREESERVE_API_KEY, or .* --allow-anonymous"):
            load_config(path, host=host)
    config = load_config(path, host=host, allow_anonymous=is_open)
    assert config.http_options.host == (host or "0.0.0.0")
    assert config.applications[0].args.get("allow_anonymous", False) == is_open


def test_engine_args_are_merged_over_the_targets_own_and_no_others(tmp_path):
    config = yaml.safe_load(LOCAL)
    args = config["applications"][0]["args"]
    own = {"max_num_seqs": 8, "dtype": "float32", "hf_overrides": {"a": 1, "b": 1}}
    args["target"]["engine_args"] = args["draft"]["engine_args"] = own  # one anchor in YAML
    given = {"max_num_seqs": 4, "hf_overrides": {"b": 2}, "reasoning_parser": "qwen3"}
    path = write(tmp_path, yaml.safe_dump(config))
    [merged] = load_config(path, engine_args=given).applications
    [replaced] = load_config(path, engine_args=given, model="other").applications
    expected = own | given | {"hf_overrides": {"a": 1, "b": 2}}
    assert (
        merged.args["target"]["engine_args"] == replaced.args["target"]["engine_args"] == expected
    )
    assert merged.args["draft"]["engine_args"] == own


def test_another_model_leaves_the_configs_adapters_behind(tmp_path):
    path = write(tmp_path, LOCAL.replace("tool_parser: hermes", "adapters: {legal: org/legal}"))
    targets = [load_config(path, model=m).applications[0].args["target"] for m in (None, "other")]
    assert [target.get("adapters") for target in targets] == [{"legal": "org/legal"}, None]


def test_another_model_leaves_the_configs_drafter_and_parsers_behind():
    [application] = load_config(CONFIGS / "gpu.yaml", model="other").applications
    target = {"model": "other", "num_gpus": 0.78, "engine_args": {"max_model_len": 16384}}
    embedder = {"model": "sentence-transformers/all-MiniLM-L6-v2", "num_gpus": 0.02}
    router = {"direct_ingress": True}
    assert application.args == {"target": target, "embedder": embedder, "router": router}


def test_the_device_holds_for_every_model():
    [application] = load_config(CONFIGS / "gpu.yaml", device="cpu").applications
    models = [application.args[role] for role in ("target", "draft", "embedder")]
    assert [section["num_gpus"] for section in models] == [0, 0, 0]


@pytest.mark.parametrize(
    ("gibibytes", "device", "has_drafter"),
    [([], None, True), ([8], None, False), ([8], "cpu", True), ([8, 24], None, True)],
)
def test_the_small_default_leaves_its_drafter_off_a_small_card(
    monkeypatch, caplog, gibibytes, device, has_drafter
):
    monkeypatch.setattr("treeserve.serve.config.choose_model", lambda _: "the small one")
    monkeypatch.setattr(cards, "measure_cards", lambda: [size * 2**30 for size in gibibytes])
    [application] = load_config(device=device).applications
    assert ("draft" in application.args) == has_drafter
    assert ("without the drafter" in caplog.text) != has_drafter


def test_flags_change_a_config_whose_engine_args_are_null(tmp_path):
    path, _ = write_config(tmp_path, engine_args=None)
    config = load_config(path, model="other", engine_args={"max_model_len": 64})
    target = config.applications[0].args["target"]
    assert (target["model"], target["engine_args"]) == ("other", {"max_model_len": 64})


@pytest.mark.parametrize(
    ("router", "keys", "is_direct"),
    [
        ("null", "", True),
        ("{num_replicas: 2}", "", False),
        ("{autoscaling: {max_replicas: 2}}", "", False),
        ("{num_replicas: 2, direct_ingress: true}", "", True),
        ("{direct_ingress: false}", "", False),
        ("{}", "proxy_location: HeadOnly", False),
        ("{}", "  - {name: other, import_path: 'other:app', route_prefix: /other}", False),
    ],
)
def test_a_lone_router_takes_the_proxys_place(tmp_path, router, keys, is_direct):
    config = load_config(write(tmp_path, f"{LOCAL}      router: {router}\n{keys}"))
    assert AppConfig.from_args(config.applications[0].args).router.direct_ingress == is_direct
    assert (config.proxy_location == "Disabled") == is_direct
