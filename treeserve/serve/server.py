import logging
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ApplicationStatus, ServeDeploySchema

from deployments.cluster.relay import collecting_warnings
from deployments.cluster.resources import Reservation, count_cards
from deployments.config import AppConfig
from tokentree.log import warn
from treepass import check_vllm_version
from treepass.patches import check_patches
from treeserve.environment import NO_GPU
from treeserve.serve.cluster import start_local_ray
from treeserve.serve.config import list_own_applications

# For the last responses to pass through the proxy.
_FLUSH_S = 2
_EXCEPTION_LINE = re.compile(r"(?:^|\] )(?:[\w.]+\.)?(\w*(?:Error|Exception): .+)", re.MULTILINE)


class StartError(RuntimeError):
    pass


def run_server(
    config: ServeDeploySchema,
    metrics_port: int | None,
    on_ready: Callable[[str], None],
    needs_gpu: bool = False,
    verbose: bool = False,
) -> None:
    """Serve `config` on a new local Ray cluster until SIGINT or SIGTERM.

    Open requests then finish, unless a second signal comes.
    """
    http = config.http_options
    try:
        check_vllm_version()
        check_patches("ray")
    except RuntimeError as error:
        raise StartError(error) from None
    _check_port(http.host, http.port)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        # With `verbose`, Ray prints them among all the rest.
        read_warnings = list if verbose else stack.enter_context(_silencing_ray())
        stack.callback(_stop_ray)
        logs = _start_ray(metrics_port, verbose)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # after Ray has set its own
        if needs_gpu and not ray.cluster_resources().get("GPU"):
            raise StartError(NO_GPU)
        _check_resources(config)
        _announce_models(config)
        serve.start(
            proxy_location=config.proxy_location,
            http_options=http.model_dump(),
            grpc_options=config.grpc_options.model_dump(),
        )
        client = _get_global_client()
        assert client is not None
        client.deploy_apps(config)
        _relay_until(lambda: _is_running(len(config.applications), logs), read_warnings)
        client.wait_for_proxies_serving()
        host = f"[{http.host}]" if ":" in http.host else http.host
        on_ready(
            f"http://{host}:{http.port}{(config.applications[0].route_prefix or '').rstrip('/')}"
        )
        with suppress(KeyboardInterrupt):
            _relay_until(lambda: False, read_warnings)
        _drain(config)


@contextmanager
def _silencing_ray() -> Iterator[Callable[[], list[str]]]:
    """Gives a function that returns the replicas' new warnings."""
    for name in ("ray", "ray.serve"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Ray prints there of every task that it retries, even in an orderly stop.
    with Path(os.devnull).open("w") as null, redirect_stdout(null), collecting_warnings() as read:
        yield read


def _start_ray(metrics_port: int | None, verbose: bool) -> Path:
    """Gives the folder of the logs."""
    warn("starting Ray")
    level = logging.getLogger("ray").level
    logs = start_local_ray(
        _metrics_export_port=metrics_port, log_to_driver=verbose, logging_level=level
    )
    warn(f"the logs are in {logs}" + ("" if verbose else "; --verbose prints them here"))
    return logs


def _stop_ray() -> None:
    if ray.is_initialized():
        serve.shutdown()
    ray.shutdown()


def _announce_models(config: ServeDeploySchema) -> None:
    """Those that start now, and not with their first request."""
    for app in _parse_own_apps(config):
        models = {role: own.config for role, own in Reservation.choose_all(app).items()}
        for role, section in {**models, "embedder": app.embedder}.items():
            if section and section.min_replicas:
                warn(f"loading the {role} model, {section.model}")


def _relay_until(is_done: Callable[[], bool], read_warnings: Callable[[], list[str]]) -> None:
    while True:
        try:
            if is_done():
                return
        finally:
            for warning in read_warnings():
                warn(warning)
        time.sleep(1)  # each look costs CPU time that the engines are short of


def _parse_own_apps(config: ServeDeploySchema) -> list[AppConfig]:
    return [AppConfig.from_args(app.args) for app in list_own_applications(config)]


def _drain(config: ServeDeploySchema) -> None:
    """Serve's own shutdown kills the proxy first, and with it every open response."""
    routers = [serve.get_app_handle(app.name) for app in list_own_applications(config)]
    timeout_ms = max((app.timeout_ms for app in _parse_own_apps(config)), default=0)
    deadline = time.monotonic() + timeout_ms / 1000

    def count_open() -> int:
        # Asked anew each time, as a router may have started meanwhile.
        replies = [
            reply for r in routers for reply in r.broadcast("drain").results(return_exceptions=True)
        ]
        return sum(reply for reply in replies if isinstance(reply, int))

    if num_open := count_open():
        warn(f"stopping once the open requests ({num_open:,}) finish; interrupt again to stop now")
        while count_open() and time.monotonic() < deadline:
            time.sleep(0.25)
        time.sleep(_FLUSH_S)


def _check_port(host: str, port: int) -> None:
    # Serve's proxies share a port, so a second server would silently take half of the requests.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def _check_resources(config: ServeDeploySchema) -> None:
    """Serve would wait for more nodes, and this cluster will never have any."""
    available = ray.cluster_resources()
    for app in _parse_own_apps(config):
        models = Reservation.choose_all(app)
        embedders = [app.embedder] * max(1, app.embedder.min_replicas) if app.embedder else []
        others = {"GPU": [e.num_gpus for e in embedders], "CPU": [e.num_cpus for e in embedders]}
        names = [*models, *(["embedder"] if any(map(any, others.values())) else [])]
        who = f"the {' and the '.join(names)} {'need' if names[1:] else 'needs'}"
        for name in ("GPU", "CPU"):
            wanted = sum(m.total[name] * max(1, m.config.min_replicas) for m in models.values())
            wanted += sum(others[name])
            if round(wanted, 4) > (present := available.get(name, 0)):
                raise StartError(f"{who} {wanted:g} {name}, and this machine has {present:g}")
        num_cards = count_cards(models.values(), others["GPU"])
        if num_cards > (present := available.get("GPU", 0)):
            raise StartError(
                f"{who} {num_cards} cards, as a rank's share cannot be split over two, and this"
                f" machine has {present:g}"
            )


def _is_running(num_applications: int, logs: Path) -> bool:
    """Raises if it never will be."""
    applications = serve.status().applications.values()
    for application in applications:
        messages = [d.message for d in application.deployments.values()]
        report = "\n".join([application.message, *messages])
        # Serve would try a replica twice more, for the same cause and minutes later.
        if application.status == ApplicationStatus.DEPLOY_FAILED or "failed to start" in report:
            raise StartError(_find_cause(report, logs))
    return sum(app.status == ApplicationStatus.RUNNING for app in applications) == num_applications


def _find_cause(report: str, logs: Path) -> str:
    """The last exception in Serve's report, or in the engine's log if vLLM only points there."""
    if "Engine core initialization failed" in report:
        outputs = (path.read_text(errors="replace") for path in logs.glob("worker-*"))
        lines = [line for output in outputs for line in output.splitlines()]
        report = "\n".join(line for line in lines if "(EngineCore" in line) or report
    exceptions = list(_EXCEPTION_LINE.finditer(report))
    if not exceptions:
        return report.strip()
    return " ".join(report[exceptions[-1].start(1) :].split("\n(EngineCore")[0].split())
