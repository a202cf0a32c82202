"""A Ray cluster of this one host, which talks to no other."""

import os
import site
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray._private import services

from deployments.cluster.transport import PROXY_ENVIRONMENT
from treepass.config.environment import restoring_variables
from treepass.patches import patching


def start_local_ray(**options: Any) -> Path:
    """Start Ray, after `keep_local`, and return the folder of its logs."""
    start_api_server = services.start_api_server

    # Even with usage statistics off, Ray's API server asks the clouds' metadata services where
    # it runs, unless it finds this file at home. So that one process gets a home of its own.
    def start_with_own_home(*args: Any, **kwargs: Any) -> Any:
        with restoring_variables(HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
            return start_api_server(*args, **kwargs)

    os.environ.update(PROXY_ENVIRONMENT | dict(os.environ))
    home = Path(_HOME.name)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with patching(services, "start_api_server", start_with_own_home):
        context: Any = ray.init(address="local", include_dashboard=False, **options)
    return Path(context.address_info["session_dir"], "logs")


_HOME = TemporaryDirectory(prefix="treeserve-")  # removed at exit
