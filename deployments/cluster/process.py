"""Set-up that every replica's process needs."""

import logging
import os
from typing import Any

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica

from tokentree.log import logger
from treepass.patches import check_patches, patch
from treeserve_client.wire.errors import DecisionError


def prepare_process() -> None:
    """Call it in the deployment's constructor."""
    check_patches("ray")
    serve_logger = logging.getLogger("ray.serve")
    logger.parent = serve_logger
    serve_logger.addFilter(_hide_callers_text)
    patch(replica, "add_port_to_grpc_server", _listen_on_node_address)
    # An engine's process starts its ranks through Ray, and would otherwise found a new cluster.
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address


def _hide_callers_text(record: logging.LogRecord) -> bool:
    """Serve logs whatever a handle method raises, and our messages may quote the request."""
    if record.exc_info and isinstance(error := record.exc_info[1], DecisionError):
        record.msg, record.args, record.exc_info = f"Request failed with {error.code}.", (), None
    return True


def _listen_on_node_address(server: Any, _address: str) -> Any:
    """Serve would open this internal port on every interface, even in a loopback cluster."""
    host = ray.util.get_node_ip_address()
    return add_port_to_grpc_server(server, f"[{host}]:0" if ":" in host else f"{host}:0")
