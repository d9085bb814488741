"""The Serve application: `serve run deployments.app:build model=MODEL [key=value ...]`."""

import logging
import math
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from deployments.draining import drain_all
from deployments.logs import arguments_are_hidden, log_to_terminal
from deployments.ray_internals import HEAD_RESOURCE, around_next_connection, command_line_hidden
from deployments.router.deployment import Router
from deployments.scaling import DRAIN_SECONDS, replica_options
from deployments.scheduler.deployment import SchedulerReplica
from deployments.scheduler.worker_link import RankActors
from deployments.settings.actor_environment import actor_environment
from deployments.settings.flags import Launch
from deployments.settings.preparation import prepare, prepare_apart, with_absolute_paths
from deployments.settings.reading import read_keys
from deployments.signals import sigterm_as_ctrl_c
from deployments.worker.actors import FollowerActor, WorkerActor
from deployments.worker.placement import place, survey
from engine.config import Config
from engine.errors import StartupError
from engine.plan import Plan

logger = logging.getLogger("forerun")

_OPEN_CALLS = 100_000  # requests queue in a scheduler, which can batch and order them, and never in Serve

# A router holds its clients' connections, so it stays off the nodes that come and go.
_ON_THE_HEAD = {"resources": {HEAD_RESOURCE: 0.001}}


def build(arguments: Mapping[str, Any]) -> serve.Application:
    log_to_terminal()
    return _build_in_task(arguments) if ray.is_initialized() else _build_in_driver(arguments)


def _build_in_task(arguments: Mapping[str, Any]) -> serve.Application:
    """Serve builds a config file's application in a process that ends afterwards, and reports its exception."""
    if arguments.keys() & {"api_key", "api-key"} and not arguments_are_hidden():
        logger.warning(
            "Serve may have logged this file's args, api_key too. "
            "Copy the runtime_env of deployments/serve.yaml, or use FORERUN_API_KEY."
        )
    try:
        return bind(prepare(with_absolute_paths(read_keys(arguments))))
    except StartupError as error:
        raise StartupError(str(error)) from None


def _build_in_driver(arguments: Mapping[str, Any]) -> serve.Application:
    try:
        application = bind(prepare_apart(with_absolute_paths(read_keys(arguments))).result())
    except StartupError as error:
        raise SystemExit(f"forerun: {error}") from None
    around_next_connection(sigterm_as_ctrl_c(drain_all), command_line_hidden())
    return application


def _log_gpu_settings(config: Config) -> None:
    for name in "gpu_memory_utilization", "enforce_eager":
        if getattr(config, name) != getattr(Config, name):
            logger.info("--%s changes nothing without a GPU.", name.replace("_", "-"))


def bind(
    plan: Plan, private: Launch | None = None, worker: type[WorkerActor] = WorkerActor, *, one_try: bool = False
) -> serve.Application:
    """`private` says that the Ray is forerun's own, which never grows and has no proxy, and where to listen."""
    config = plan.config
    cluster = survey(private is not None)
    replicas = config.most_replicas if private else config.data_parallel_size  # these must fit as the cluster is
    placement = place(config.kernels, cluster, config.tensor_parallel_size, replicas)
    plan = replace(plan, config=replace(config, kernels=placement.kernels))
    if not placement.gpus:
        _log_gpu_settings(config)
        plan = replace(plan, replicas_per_machine=math.ceil(config.data_parallel_size / cluster.machines))
    actor: dict[str, Any] = {"num_cpus": 0}
    if not private:  # a private Ray has these from its start, and no agent to set them
        actor["runtime_env"] = {"env_vars": actor_environment(traces=bool(config.otlp_traces_endpoint))}
    shared: dict[str, Any] = {
        "max_ongoing_requests": _OPEN_CALLS,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "graceful_shutdown_wait_loop_s": 1,
    }
    if one_try:  # what failed at start-up would fail again; but Serve would also give up a redeployment at one death
        shared["max_constructor_retry_count"] = 1
    scheduler = serve.deployment(
        name="Scheduler",
        ray_actor_options=actor,
        placement_group_bundles=[placement.bundle] * config.tensor_parallel_size,
        health_check_period_s=2,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        **shared | replica_options(config),
    )(SchedulerReplica)
    router = serve.deployment(name="Router", ray_actor_options=actor | _ON_THE_HEAD, **shared)(serve.ingress()(Router))
    ranks = RankActors(worker, FollowerActor, placement.cpus, placement.gpus)
    return router.bind(plan, scheduler.bind(plan, ranks), private, uuid.uuid4().hex)
