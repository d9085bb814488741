"""SIGTERM, for a process that starts a Ray."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Processes started in the block inherit a blocked SIGTERM, so they outlast one sent to the whole group."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """For a block that connects to Ray, whose own handler prints a native stack and aborts three seconds later."""
    with shielding_children():
        yield
        signal.signal(signal.SIGTERM, signal.default_int_handler)
