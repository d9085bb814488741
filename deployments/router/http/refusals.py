"""Logs the requests that are turned away, at a bounded rate."""

import asyncio
import json
import logging
from collections import Counter
from http import HTTPStatus

from starlette.types import Scope

from deployments.router.http.caller import caller_of

logger = logging.getLogger("forerun.api")

MOST_LINES = 20
PERIOD_SECONDS = 10.0
_SHOWN_CHARACTERS = 100


class RefusalLog:
    """A line names the field at fault and not the message, which may quote a prompt."""

    def __init__(self) -> None:
        self._lines = 0
        self._unlogged: Counter[int] = Counter()

    def add(self, scope: Scope, status: int, body: bytes) -> None:
        """`body` is an error's JSON."""
        if not self._lines:
            asyncio.get_running_loop().call_later(PERIOD_SECONDS, self._end_period)
        if self._lines == MOST_LINES:
            self._unlogged[status] += 1
            return
        self._lines += 1
        error = json.loads(body)["error"]
        details = "".join(f", {key} {_shown(error[key])}" for key in ("code", "param") if error[key])
        phrase = HTTPStatus(status).phrase
        request = _shown(f"{scope['method']} {scope['path']}")
        logger.warning("Refused %s: %d %s%s, id %s.", request, status, phrase, details, caller_of(scope).request_id)

    def _end_period(self) -> None:
        if self._unlogged:
            counts = ", ".join(f"{count} with {status}" for status, count in sorted(self._unlogged.items()))
            logger.warning("Refused more requests in %g s: %s.", PERIOD_SECONDS, counts)
        self._lines = 0
        self._unlogged.clear()


def _shown(text: str) -> str:
    return ascii(text[:_SHOWN_CHARACTERS])
