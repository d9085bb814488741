"""What `forerun serve` does with Ray: start one or join one, and deploy on it."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import AuthenticationError, RayError
from ray.serve.exceptions import RayServeException

from deployments import draining, ray_internals
from deployments.app import bind
from deployments.cli.log_relay import relaying_logs
from deployments.cli.private_ray import OBJECT_STORE_BYTES
from deployments.cli.processes import ending_descendants
from deployments.settings.actor_environment import actor_environment
from deployments.settings.flags import Launch
from deployments.signals import shielding_children
from engine.errors import StartupError
from engine.plan import Plan

_APPLICATION = "forerun"


@contextlib.contextmanager
def private(folder: Path) -> Iterator[None]:
    """The environment must already be that of `private_environment`."""
    os.environ.update(actor_environment())
    try:
        # Ray puts the working folder first on every process's import path, and draining needs Ray alive.
        with contextlib.chdir(folder), shielding_children(), ray_internals.lean_node():
            _start_ray()
        with relaying_logs(ray_internals.logs_folder()):
            yield
    finally:
        with ending_descendants():  # Ray does not wait for its workers to go
            ray.shutdown()


def _start_ray() -> None:
    try:
        _connect(
            "local",
            num_cpus=os.cpu_count(),  # Ray would round a quota of half a core down to none
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=OBJECT_STORE_BYTES,
        )
    except Exception as error:  # on a machine that is too busy, Ray raises a bare `Exception`
        raise StartupError(f"Ray did not start: {_cause(str(error))}") from None


def _connect(address: str, **options: Any) -> None:
    with ray_internals.command_line_hidden():
        ray.init(address=address, logging_level=logging.ERROR, **options)


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    """Leaves the cluster as it was found."""
    try:
        _connect(address)
    except (OSError, ValueError, RuntimeError, AuthenticationError) as error:
        raise StartupError(f"Cannot join the Ray cluster at {address}: {_cause(str(error))}") from None
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        status = serve.status()
        if _APPLICATION in status.applications:
            raise StartupError(f"The Ray cluster at {address} already runs an application named {_APPLICATION}.")
        stack.callback(_withdraw, serve_was_running=bool(status.proxies or status.applications))
        yield


def deploy(plan: Future[Plan], where: Launch, is_private: bool) -> None:
    if plan.done():
        plan.result()  # an error need not wait for Serve
    level = {None: "error", "trace": "debug"}.get(where.uvicorn_log_level) or str(where.uvicorn_log_level)
    access = level in ("debug", "info") and not where.disable_uvicorn_access_log
    logs = {"log_level": level.upper(), "enable_access_log": access}
    logging.getLogger("ray.serve").disabled = where.uvicorn_log_level is None
    try:
        if is_private:
            serve.start(proxy_location="Disabled", logging_config=logs)
        else:
            serve.start(http_options={"host": where.host, "port": where.port}, logging_config=logs)
            _check_listening(where)
        application = bind(plan.result(), where if is_private else None, one_try=True)
        routers = serve.run(application, name=_APPLICATION, logging_config=logs)
        routers.broadcast("wait_until_serving").results()
    except (RuntimeError, TimeoutError, RayError, RayServeException) as error:
        raise StartupError(_cause(_replica_failure() or str(error))) from None


def drain() -> None:
    draining.drain(_APPLICATION)


def _check_listening(where: Launch) -> None:
    """A Serve that was already running keeps its own host and port."""
    http = ray_internals.proxy_options()
    if http and (http.host, http.port) != (where.host, where.port):
        raise StartupError(f"Serve already listens on this cluster; give --host {http.host} --port {http.port}.")


def _withdraw(serve_was_running: bool) -> None:
    if serve_was_running or serve.status().applications.keys() - {_APPLICATION}:
        with contextlib.suppress(TimeoutError):  # Serve goes on draining it
            serve.delete(_APPLICATION)
    else:
        serve.shutdown()


def _replica_failure() -> str | None:
    """Serve's exception only names a deployment that failed to start. Its status holds the traceback."""
    application = serve.status().applications.get(_APPLICATION)
    deployments = application.deployments.values() if application else ()
    return next((each.message for each in deployments if each.status == "DEPLOY_FAILED"), None)


def _cause(report: str) -> str:
    """The sentence that a traceback, or any other long report, ends with."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", report).strip()
    _, ours, sentence = text.rpartition(f"{StartupError.__module__}.{StartupError.__name__}: ")
    return " ".join(sentence.split()) if ours else text.rpartition("\n")[2]
