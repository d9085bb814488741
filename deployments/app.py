"""The Serve application: `serve run deployments.app:build model=MODEL [key=value ...]`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from deployments.logs import log_to_terminal
from deployments.placement import place, survey
from deployments.preparation import prepare, with_absolute_paths
from deployments.router import Router
from deployments.scheduler import SchedulerReplica
from deployments.settings.reading import read_keys
from engine.config import Config
from engine.errors import StartupError
from engine.plan import Plan

logger = logging.getLogger("forerun")

_OPEN_CALLS = 100_000  # requests queue in the scheduler, which can batch and order them, and never in Serve

# Both deployments are purely asynchronous, so Serve's extra threads would only add hand-overs.
_ONE_EVENT_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}


def build(arguments: Mapping[str, Any]) -> serve.Application:
    log_to_terminal()
    try:
        return bind(prepare(with_absolute_paths(read_keys(arguments))))
    except StartupError as error:
        if ray.is_initialized():  # Serve builds a config file's application in a task, and reports its exception
            raise StartupError(str(error)) from None
        raise SystemExit(f"forerun: {error}") from None


def _log_gpu_settings(config: Config) -> None:
    for name in "gpu_memory_utilization", "enforce_eager":
        if getattr(config, name) != getattr(Config, name):
            logger.info("--%s changes nothing without a GPU.", name.replace("_", "-"))


def bind(plan: Plan, private: bool = False) -> serve.Application:
    """`private` says that the Ray is forerun's own, which never grows."""
    ranks = plan.config.tensor_parallel_size
    placement = place(plan.config.kernels, survey(private), ranks)
    plan = replace(plan, config=replace(plan.config, kernels=placement.kernels))
    if not placement.gpus:
        _log_gpu_settings(plan.config)
    shared: dict[str, Any] = {
        "max_ongoing_requests": _OPEN_CALLS,
        "max_constructor_retry_count": 1,  # what failed at start-up would fail again
        "ray_actor_options": {"num_cpus": 0, "runtime_env": {"env_vars": _ONE_EVENT_LOOP}},
    }
    scheduler = serve.deployment(
        name="Scheduler",
        placement_group_bundles=[placement.bundle] * ranks,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        **shared,
    )(SchedulerReplica)
    router = serve.deployment(name="Router", **shared)(serve.ingress()(Router))
    return router.bind(plan, scheduler.bind(plan, placement))
