"""What each rank asks Ray for. The cluster decides, since the machine that deploys may have no GPU."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray
import yaml

from deployments import ray_internals
from engine.config import KernelsName
from engine.errors import StartupError

logger = logging.getLogger("forerun")


class Cluster(NamedTuple):
    gpus: int
    can_add_gpu: bool | None  # None where an autoscaler may exist that does not say what it can add
    interprets: bool = False  # Triton runs on the CPU
    cpus: float = 0
    machines: int = 1  # that have CPUs to give


class Placement(NamedTuple):
    """Of one rank."""

    kernels: KernelsName  # never auto, so that no worker takes a GPU that Ray has not given it
    gpus: int
    cpus: float = 1  # only what Ray reserves; the ranks of a machine share every core that they may run on

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}


def place(kernels: KernelsName, cluster: Cluster, ranks_each: int = 1, replicas: int = 1) -> Placement:
    ranks = ranks_each * replicas
    # With fewer cores than ranks, an equal number of ranks shares each. Ray counts in ten-thousandths.
    cpus = 10_000 // math.ceil(ranks / cluster.cpus) / 10_000 if cluster.cpus >= 1 else 1
    within_reach = cluster.gpus > 0 or cluster.can_add_gpu
    if kernels == "auto":
        kernels = "triton" if within_reach and not cluster.interprets else "cpu"
    if kernels != "triton" or cluster.interprets:
        return Placement(kernels, 0, cpus)
    if cluster.gpus < ranks and cluster.can_add_gpu is None:
        logger.warning("%d of %d GPUs are in sight, so replicas will wait for the rest.", cluster.gpus, ranks)
    elif cluster.gpus < ranks and not cluster.can_add_gpu:
        sizes = "--tensor-parallel-size" if replicas == 1 else "the number of replicas or of their ranks,"
        remedy = f"lower {sizes} or use" if cluster.gpus else "use"
        raise StartupError(
            f"--kernels triton needs an NVIDIA GPU for each rank, and Ray has {cluster.gpus} of {ranks} and can add "
            f"none; {remedy} --kernels cpu."
        )
    return Placement(kernels, 1, cpus)


def survey(private: bool) -> Cluster:
    """`serve run` builds the application before it connects, and then only this machine can be asked."""
    interprets = os.environ.get("TRITON_INTERPRET") == "1"
    launched = Path.home() / "ray_bootstrap_config.yaml"  # the cluster launcher leaves its file on the head
    can_add = launcher_can_add_gpu(yaml.safe_load(launched.read_bytes()) or {}) if launched.exists() else None
    if not ray.is_initialized():
        return Cluster(ray_internals.local_gpus(), can_add, interprets, ray_internals.local_cpus())
    if ceilings := ray_internals.autoscaler_ceilings():
        can_add = ceilings.get("GPU", 0) > 0
    resources = ray.cluster_resources()
    machines = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes()) or 1
    gpus, cpus = int(resources.get("GPU", 0)), resources.get("CPU", 0)
    return Cluster(gpus, False if private else can_add, interprets, cpus, machines)


def launcher_can_add_gpu(config: Mapping[str, Any]) -> bool | None:
    """From the node types of a cluster.yaml."""
    if not (node_types := config.get("available_node_types")):
        return None
    return any(
        node.get("resources", {}).get("GPU", 0) > 0 and node.get("max_workers", config.get("max_workers")) != 0
        for node in node_types.values()
    )
