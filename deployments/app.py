from typing import Any

from ray import serve
from ray.serve import Application

from deployments.cluster.autoscaling import scaling_options
from deployments.cluster.resources import Reservation, reserve_for_embedder
from deployments.cluster.transport import replica_runtime_env
from deployments.config import AppConfig
from deployments.http.direct import DIRECT_ENVIRONMENT
from deployments.http.ingress import Ingress
from deployments.replicas.draft import DraftReplica
from deployments.replicas.embedder import EmbedderReplica
from deployments.replicas.target import TargetReplica
from deployments.router.admission import MAX_REQUESTS
from deployments.router.placement import PrefixRouter
from deployments.router.router import Router


def build_app(args: dict[str, Any]) -> Application:
    """Routers, with HTTP routes, in front of the model. `args` holds the keys of `AppConfig`."""
    return _bind(serve.ingress()(Ingress), AppConfig.from_args(args))


def build_component(args: dict[str, Any]) -> Application:
    """The same without routes, to bind into an application that has its own."""
    return _bind(Router, AppConfig.from_args(args))


def _bind(router_class: Any, config: AppConfig) -> Application:
    reservations = Reservation.choose_all(config)
    drafter_args, draft_app = None, None
    if draft := reservations.get("draft"):
        drafter_args = draft.engine_args | {"model": draft.config.model}
        draft_app = _model("Draft", DraftReplica, draft, config).bind(draft)
    target = reservations["target"]
    target_app = _model("Target", TargetReplica, target, config).bind(
        target, config.speculation, drafter_args, draft_app, bool(draft and draft.is_on_standby)
    )
    is_direct = config.router.direct_ingress and router_class is not Router
    router = serve.deployment(
        name="Router",
        ray_actor_options={
            "num_cpus": config.router.num_cpus,
            "runtime_env": replica_runtime_env(**DIRECT_ENVIRONMENT if is_direct else {}),
        },
        # In an update, new routers start before old ones stop.
        max_surge_percent=100,
        **_shared_options(config) | scaling_options(config.router),
    )(router_class)
    embedder_app = None
    if embedder := config.embedder:
        options = {"ray_actor_options": reserve_for_embedder(embedder)} | scaling_options(embedder)
        embedder_app = _replicas("Embedder", EmbedderReplica, options, config).bind(embedder)
    return router.bind(config, target_app, draft_app, embedder_app)


def _model(name: str, replica_class: type, reservation: Reservation, config: AppConfig) -> Any:
    options = reservation.deployment_options | scaling_options(reservation.config)
    options["request_router_config"] = {"request_router_class": PrefixRouter}
    return _replicas(name, replica_class, options, config)


def _replicas(name: str, replica_class: type, options: dict[str, Any], config: AppConfig) -> Any:
    # The router logs each request; this would be a line for each shard.
    options = options | {"logging_config": {"enable_access_log": False}}
    return serve.deployment(name=name, **_shared_options(config), **options)(replica_class)


def _shared_options(config: AppConfig) -> dict[str, Any]:
    return {
        # Work is bounded in tokens, by the router's queue and the target's budget.
        "max_ongoing_requests": 2 * MAX_REQUESTS,
        "health_check_period_s": 2,
        # Three misses mark a frozen replica dead. A working one never blocks its event loop.
        "health_check_timeout_s": 10,
        # A replica that is being stopped has as long as its requests do.
        "graceful_shutdown_timeout_s": config.timeout_ms / 1000,
    }
