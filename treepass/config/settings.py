"""Our own settings, which reach all of an engine's processes inside vLLM's config."""

from typing import Any, cast

from vllm.config import VllmConfig

ARITHMETIC_KEY = "treeserve_arithmetic"
IS_DRAFTER_KEY = "treeserve_is_drafter"
SHARED_STEP_KEY = "treeserve_shared_step_tokens"
STEP_TIME_KEY = "treeserve_step_s"


def get_settings(config: VllmConfig) -> dict[str, Any]:
    return cast(dict[str, Any], config.additional_config)
