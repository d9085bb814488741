"""Every use of Ray's private parts. tests/deployments/test_ray_internals.py tells which one a new Ray has broken."""

import inspect
from collections.abc import Callable, Mapping, Sized
from typing import Any

import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.state import state
from ray._private.utils import get_num_cpus
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.serve.config import AutoscalingConfig, HTTPOptions
from ray.serve.context import ReplicaContext, _get_global_client

HEAD_RESOURCE = "node:__internal_head__"


def local_cpus() -> float:
    """What a Ray started on this machine would count."""
    return get_num_cpus()


def local_gpus() -> int:
    return NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()


def autoscaler_ceilings() -> Mapping[str, int]:
    """The most of each resource that the cluster can grow to. Empty if its autoscaler has not said."""
    return state.get_max_resources_from_cluster_config() or {}


def proxy_options() -> HTTPOptions | None:
    """Those of the Serve that runs on this cluster."""
    client = _get_global_client()
    return client.http_config if client else None


def autoscaling_of(replica: ReplicaContext) -> AutoscalingConfig | None:
    return replica._deployment_config.autoscaling_config


def replica_actor(name: str) -> Any:
    """Raises `ValueError` if it has gone."""
    return ray.get_actor(name, SERVE_NAMESPACE)


def queue_behind(send: Callable[..., object]) -> Sized:
    """The messages that Serve's `send` has taken and its proxy has not. Empty for any other server's `send`."""
    closure = inspect.getclosurevars(send).nonlocals if inspect.isfunction(send) else {}
    return getattr(closure.get("result_queue"), "_message_queue", ())
