"""A Ray of one's own: every port on loopback or behind a random token, nothing sent out, nothing left behind."""

import contextlib
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

OBJECT_STORE_BYTES = 128 * 2**20  # next to nothing passes through it

_LONGEST_FOLDER = 20  # Ray's sockets lie deep below the folder, and the path of a socket has about 100 bytes

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node on loopback
    "RAY_AUTH_MODE": "token",  # each Serve replica still binds a gRPC port on all addresses
    "no_grpc_proxy": "127.0.0.1,localhost,::1",  # or Serve would send requests through the user's `http_proxy`
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` too, its processes share this one's installation
    "NCCL_SOCKET_IFNAME": "lo",  # the other links between ranks take the node's address
}

# The control plane shares its cores with the kernels.
_FRUGAL = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",  # to Ray's own metrics, which are off
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_enable_timeline": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",  # only an autoscaler reads them
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_kill_idle_workers_interval_ms": "5000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill the worker when other programs fill the machine
    "RAY_enable_worker_prestart": "0",  # or each core would get a process that nothing uses
    "RAY_prestart_worker_first_driver": "0",
}

# On a busy machine a process takes long to start or to answer, and Ray would take it for dead.
_PATIENT = {
    "RAY_gcs_server_port_wait_time_s": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_health_check_failure_threshold": "100",
}


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """The home and the temporary folder of a private Ray."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="forerun-", dir=parent, ignore_cleanup_errors=True) as folder:
        # Without this file in its home, the head asks cloud metadata addresses, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield Path(folder)


def private_environment(folder: Path) -> dict[str, str]:
    """The variables to set before Ray is imported. The user's own values win, but not over those of privacy."""
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    from_true_home = {
        "XDG_CACHE_HOME": cache,
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }  # the model cache follows the first
    defaults = {name: os.environ.get(name) or value for name, value in (_FRUGAL | _PATIENT | from_true_home).items()}
    return (
        defaults | _PRIVATE | {"HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    )
