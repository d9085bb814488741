"""Every use of Ray's private parts. tests/deployments/test_ray_internals.py tells which one a new Ray has broken."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray import _raylet as native
from ray import serve
from ray._private import ray_constants, services, utils
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.node import Node
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray._private.state import state
from ray.experimental import internal_kv
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.serve.config import AutoscalingConfig, HTTPOptions
from ray.serve.context import ReplicaContext, _get_global_client
from ray.serve.handle import DeploymentHandle

HEAD_RESOURCE = "node:__internal_head__"

# What Ray's log monitor shows of a node's log folder, and the lines there that are meant for the monitor alone.
OUTPUT_FILES = ("worker-*.out", "worker-*.err", "raylet.err", "gcs_server.err")
LOG_MARKERS = (ray_constants.LOG_PREFIX_ACTOR_NAME, ray_constants.LOG_PREFIX_TASK_NAME, ray_constants.LOG_PREFIX_JOB_ID)

_raylet: Any = native  # its stub lacks these names
_AGENT_PORTS = (
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    _raylet.RUNTIME_ENV_AGENT_PORT_NAME,
)
_NO_PORT = -1
# A raylet must have agents, and dies with them. It adds flags, which sh ignores, and closes their input to end them.
_IDLE_AGENT = "sh -c 'trap \"\" INT TERM HUP; exec cat'"


@contextlib.contextmanager
def lean_node() -> Iterator[None]:
    """A Ray that starts in the block has no autoscaler, dashboard, log monitor or agents, and takes no `runtime_env`.

    The agents are also what fails a start on a busy machine: a raylet gives up on them after a fixed 15 seconds.
    """
    if os.environ.keys() & {ray_constants.RAY_RUNTIME_ENV_HOOK, RAY_JOB_CONFIG_JSON_ENV_VAR}:  # these ask for one
        yield
        return
    start_process, start_raylet = services.start_ray_process, Node.start_raylet

    def without_agents(command: list[str], process_type: str, *words: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:  # of a flag given twice, the last counts
            command = [*command, *(f"--{agent}_agent_command={_IDLE_AGENT}" for agent in ("dashboard", "runtime_env"))]
        return start_process(command, process_type, *words, **options)

    def without_waiting(node: Node, *words: Any, **options: Any) -> None:
        for name in _AGENT_PORTS:
            _raylet.persist_port(node.get_session_dir_path(), node.node_id, name, _NO_PORT)
        start_raylet(node, *words, **options)

    left_out: dict[str, Any] = dict.fromkeys(("start_monitor", "start_api_server", "start_log_monitor"), _nothing)
    with (
        patch.multiple(Node, start_raylet=without_waiting, **left_out),
        patch.object(services, "start_ray_process", without_agents),
    ):
        yield


def _nothing(*words: object, **options: object) -> None:
    pass


@contextlib.contextmanager
def command_line_hidden() -> Iterator[None]:
    """A driver that connects in the block keeps its command line, and any key in it, out of Ray's records."""
    with patch.object(utils, "get_entrypoint_name", lambda: "forerun"):
        yield


def around_next_connection(*blocks: contextlib.AbstractContextManager[None]) -> None:
    """`serve run` calls `ray.init` after the application's builder has returned. That call runs inside `blocks`."""
    init = ray.init

    def wrapped(*words: Any, **options: Any) -> Any:
        ray.init = init
        with contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block)
            return init(*words, **options)

    ray.init = wrapped


def logs_folder() -> Path:
    """Of this node."""
    return Path(ray._private.worker.global_worker.node.get_logs_dir_path())


def claim(name: str) -> bool:
    """True for the first caller in the cluster's life, and for no other."""
    return not internal_kv._internal_kv_put(name, b"", overwrite=False, namespace="forerun")


def local_cpus() -> float:
    """What a Ray started on this machine would count."""
    return utils.get_num_cpus()


def local_gpus() -> int:
    return NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()


def autoscaler_ceilings() -> Mapping[str, int]:
    """The most of each resource that the cluster can grow to. Empty if its autoscaler has not said."""
    return state.get_max_resources_from_cluster_config() or {}


def proxy_options() -> HTTPOptions | None:
    """Those of the Serve that runs on this cluster."""
    client = _get_global_client()
    return client.http_config if client else None


def blocking_handle(application: str) -> DeploymentHandle[Any]:
    """For a caller without an event loop, whatever its shell has exported for the cluster's proxy."""
    handle = serve.get_app_handle(application)
    if not handle.is_initialized:
        handle._init(_run_router_in_separate_loop=True)
    return handle


def autoscaling_of(replica: ReplicaContext) -> AutoscalingConfig | None:
    return replica._deployment_config.autoscaling_config


def replica_actor(name: str) -> Any:
    """Raises `ValueError` if it has gone."""
    return ray.get_actor(name, SERVE_NAMESPACE)


def queue_behind(send: Callable[..., object]) -> Sized:
    """The messages that Serve's `send` has taken and its proxy has not. Empty for any other server's `send`."""
    closure = inspect.getclosurevars(send).nonlocals if inspect.isfunction(send) else {}
    return getattr(closure.get("result_queue"), "_message_queue", ())
