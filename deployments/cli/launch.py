"""`forerun serve`: start or join a Ray, deploy, wait for a signal, and leave nothing behind."""

import os

from deployments.cli.private_ray import private_environment, private_folder
from deployments.cli.processes import (
    bound_clean_up,
    ending_descendants,
    ignore_signals,
    interrupt_on_signals,
    wait_for_termination,
)
from deployments.heap import settle_heap
from deployments.router.http.listener import bind_port, tls_context
from deployments.settings.flags import Launch
from deployments.settings.preparation import prepare_apart, with_absolute_paths
from engine.config import Config
from engine.errors import StartupError

# This process has no event loop for Serve's handles, whatever the shell has exported for the cluster's proxy.
_HANDLES = {"RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1"}


def launch(config: Config, where: Launch) -> None:
    """Serves until a signal arrives. SIGTERM lets the open requests finish; any other is a KeyboardInterrupt."""
    address = where.address or os.environ.get("RAY_ADDRESS") or "local"
    private = address == "local"
    if private:  # an error need not wait for Ray
        bind_port(where).close()
        tls_context(where)
    elif where.ssl_certfile:
        raise StartupError(
            f"--ssl-certfile cannot be used on the cluster at {address}, where Serve's proxy listens; "
            "set ssl_certfile and ssl_keyfile under http_options in its config file, or end TLS at a load balancer."
        )
    interrupt_on_signals()
    with private_folder() as folder, ending_descendants():
        plan = prepare_apart(with_absolute_paths(config), ignore_signals)  # while Ray starts
        bound_clean_up(20 if private else 90, folder)  # withdrawing from a joined cluster may take a minute
        os.environ.update(_HANDLES | _logging_environment(where) | (private_environment(folder) if private else {}))

        from deployments.cli import cluster  # Ray reads its environment when it is imported

        with cluster.private(folder) if private else cluster.joined(address):
            interrupt_on_signals()  # Ray has put its own handler in place
            cluster.deploy(plan, where, private)
            settle_heap()
            print(f"forerun is ready at {where.url}", flush=True)
            wait_for_termination()
            cluster.drain()
            ignore_signals()


def _logging_environment(where: Launch) -> dict[str, str]:
    """The terminal shows forerun's lines as they were written, and Serve's only on request."""
    return {
        "RAY_SERVE_LOG_TO_STDERR": "1" if where.uvicorn_log_level else "0",
        "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
        "RAY_DEDUP_LOGS": "0",
        "PYTHONWARNINGS": os.environ.get("PYTHONWARNINGS") or "ignore::DeprecationWarning",  # Serve trips Ray's own
    }
