"""Bounds the requests that a router holds, from the arrival of a whole body to the last byte of its reply."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator


class QueueFull(Exception):
    """The request may be sent again later."""


class Admission:
    """Each of a request's choices counts as one."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self.held = 0
        self.closed = False
        self._capacity = capacity

    @property
    def pressed(self) -> bool:
        """Whether anyone could be waiting for a place to become free."""
        return self.closed or self.held >= self._capacity()

    def check(self, count: int, beside: int = 0) -> None:
        """Raises `QueueFull`. `beside` is what the same request holds already.

        One that is larger than the whole queue gets in when it is the only one, or it could never be served.
        """
        capacity = self._capacity()
        if count and self.held + count > capacity and (self.held > beside or capacity <= 0):
            raise QueueFull("The queue is full, at the limit of --max-waiting-requests. Try again later.")

    @contextlib.contextmanager
    def holding(self, count: int, beside: int = 0) -> Iterator[None]:
        self.check(count, beside)
        self.held += count
        try:
            yield
        finally:
            self.held -= count

    async def close(self) -> bool:
        """Returns once nothing is held, and tells whether anything was."""
        self.closed, busy = True, self.held > 0
        while self.held:
            await asyncio.sleep(0.1)
        return busy
