"""Lets an application's open requests finish, from the process that deployed it."""

import contextlib
import logging
import time

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.ray_internals import blocking_handle
from deployments.scaling import DRAIN_SECONDS

logger = logging.getLogger("forerun")

_FLUSH_SECONDS = 2  # for the last bytes to reach their clients


def drain(application: str) -> None:
    """Returns once every request that was accepted has its answer."""
    logger.info("Finishing the open requests. Another signal stops at once.")
    with contextlib.suppress(TimeoutError, RayError, RayServeException):
        if any(blocking_handle(application).broadcast("drain").results(timeout_s=DRAIN_SECONDS)):
            time.sleep(_FLUSH_SECONDS)


def drain_all() -> None:
    """Before `serve.shutdown`, which ends every application and cuts the proxy's connections at once."""
    for name, application in serve.status().applications.items():
        deployments = application.deployments
        if deployments.keys() == {"Router", "Scheduler"} and "RUNNING" in deployments["Router"].replica_states:
            drain(name)
