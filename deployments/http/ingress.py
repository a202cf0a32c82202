import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI
from ray import serve
from ray.serve.context import _get_global_client

from deployments.http.direct import listen_once_started
from deployments.http.guards import add_guards
from deployments.http.routes import Health, build_api
from deployments.router.router import Router
from treeserve_client.wire.errors import UnavailableError

# With no replica running, these mean that the target sleeps or is waking.
_WILLING = ("HEALTHY", "UPSCALING", "DOWNSCALING")
# Its own, so that a health check never queues behind requests.
_STATUS_THREAD = ThreadPoolExecutor(1, "status")


class Ingress(Router):
    """A router with HTTP routes."""

    def __serve_build_asgi_app__(self) -> FastAPI:
        api, client = build_api(self, self.check_ready), _get_global_client()
        assert client is not None
        add_guards(api, client.http_config.host, self._config)
        if self._config.router.direct_ingress:
            listen_once_started(client.http_config)
        return api

    async def check_ready(self) -> Health:
        """Raises `UnavailableError` unless the model can answer. Sends it no request."""
        self._queue.check_open()
        status = await asyncio.get_running_loop().run_in_executor(_STATUS_THREAD, serve.status)
        application = status.applications[self._target.app_name]
        target = application.deployments[self._target.deployment_name]
        if "RUNNING" in target.replica_states:
            return Health()
        if target.status in _WILLING:
            return Health(model="asleep")
        raise UnavailableError("no replica of the model is running")
