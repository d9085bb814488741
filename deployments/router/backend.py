"""What the HTTP surface needs from the rest of the application."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from deployments.router.admission import Admission
from deployments.wire.messages import Refusal
from engine.protocol import Output, Request


class Unavailable(Exception):
    """No replica can serve the request. The message says why."""


class Poisonous(Exception):
    """The request kills the replicas that run it."""


class Backend(Protocol):
    admission: Admission
    max_model_len: int | None  # the longest context that every replica holds, once one has said

    def generate(self, choices: Sequence[Request]) -> AsyncGenerator[Output, None]:
        """Run the choices of one prompt until each has finished. Closing the generator aborts them.

        Raises `Unavailable` or `Poisonous`.
        """

    async def healthy(self) -> bool:
        """Whether a request could be served now."""

    async def metrics(self) -> bytes:
        """The whole application's metrics, in Prometheus's text format."""

    def grammar_compiled(self, seconds: float) -> None:
        """Record the time that one compilation took."""

    def refused(self, reason: Refusal) -> None:
        """Record that a request was turned away."""
