"""SIGTERM, for a process that starts a Ray."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Processes started in the block inherit a blocked SIGTERM, so they outlast one sent to the whole group."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def sigterm_as_ctrl_c(first: Callable[[], None]) -> Iterator[None]:
    """For a block that connects to Ray, whose own handler prints a native stack and aborts three seconds later.

    After the block, SIGTERM calls `first` and then interrupts. A second one interrupts at once.
    """

    def stop(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        first()
        raise KeyboardInterrupt

    with shielding_children():
        yield
        signal.signal(signal.SIGTERM, stop)
