"""Stopping on a signal, and leaving no process behind."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import psutil

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_SECONDS = 0.02
_stopping = threading.Event()


def interrupt_on_signals() -> None:
    """The first stop signal raises KeyboardInterrupt. Later ones are ignored, so that cleaning up can finish."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        ignore_signals()
        raise KeyboardInterrupt

    def try_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finalizer or in a hook of `fork`, and Ray forks as it starts."""
        if lost.exc_type is KeyboardInterrupt:
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        else:
            sys.__unraisablehook__(lost)

    sys.unraisablehook = try_again
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)


def wait_for_termination() -> None:
    """Returns on SIGTERM, with the next stop signal an interrupt again. Any other interrupts as before."""
    arrived: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: arrived.append(number))
    while not arrived:
        time.sleep(0.2)
    interrupt_on_signals()


def bound_clean_up(seconds: float, folder: Path) -> None:
    """This long after a stop signal, end everything by force, in case Ray has caught the interrupt or hangs."""

    def watch() -> None:
        _stopping.wait()
        time.sleep(seconds)
        end(set(psutil.Process().children(recursive=True)))
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    _stopping.set()


@contextlib.contextmanager
def ending_descendants() -> Iterator[None]:
    """After the block, kill the processes below this one: those of then, and those that the block orphaned."""
    before = psutil.Process().children(recursive=True)
    try:
        yield
    finally:
        end({*before, *psutil.Process().children(recursive=True)})


def end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), timeout=3)
