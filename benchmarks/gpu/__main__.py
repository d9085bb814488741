"""Check the Triton kernels and the engine on this machine's GPU, then time them. Needs no network."""

import argparse
import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
CHECKS = ROOT / "tests" / "kernels" / "gpu" / "checks"
_SECONDS = 570  # on a GPU, for the checks and again for the timings
_ENGINE_SECONDS = 240  # of the checks, kept for the engine's
_AS_THEY_GO = "-v", "--no-header", "--no-summary", "--tb=short"  # their conftest.py prints each failure
_NEED_NO_GPU = "counts", "host"

report = logging.getLogger("report")
_running: set[Callable[[], None]] = set()  # what ends each


def _interrupt(number: int, _: object) -> None:
    """The parts have process groups of their own, which the terminal's signals do not reach."""
    for kill in list(_running):
        kill()
    sys.exit(128 + number)


def _run(arguments: Sequence[str], deadline: float | None) -> bool:
    """In a process of its own, so that a fault of the device spoils no other part."""
    command = [sys.executable, "-u", "-m", *arguments]
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **output, start_new_session=True) as process:

        def kill() -> None:
            """With its ranks, which would keep the pipe open."""
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        def watch() -> None:
            try:
                process.wait(deadline and deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                report.info("%s ran out of time. A second run finds its kernels compiled.", arguments[0])
            kill()

        _running.add(kill)
        threading.Thread(target=watch, daemon=True).start()
        for line in process.stdout or ():
            report.info("%s", line.rstrip())
        _running.remove(kill)
    return process.returncode == 0


def _check(deadline: float | None) -> bool:
    """Most of the time goes to compiling, so files run side by side. The engine's measures free memory, and is last."""
    options = "pytest", *_AS_THEY_GO, "-p", "no:cacheprovider", f"--confcutdir={CHECKS}"
    engine, processes = CHECKS / "check_engine.py", max(1, len(os.sched_getaffinity(0)) // 2)
    files = [str(path) for path in sorted(CHECKS.glob("check_*.py")) if path != engine]
    groups = [[*options, *files[first::processes]] for first in range(min(processes, len(files)))]
    with ThreadPoolExecutor(processes) as pool:
        verdicts = list(pool.map(partial(_run, deadline=deadline and deadline - _ENGINE_SECONDS), groups))
    return all([*verdicts, _run([*options, str(engine)], deadline)])


def _time(deadline: float | None) -> bool:
    verdicts = [_run([f"benchmarks.gpu.{module}"], deadline) for module in ("table", "served")]
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=["checks", "timings", *_NEED_NO_GPU], help="counts and host need no GPU.")
    parser.add_argument("--interpret", action="store_true", help="Rehearse on the CPU, with tiny shapes.")
    parser.add_argument("--output", type=Path, default="gpu-report.txt", help="Gets a copy of all that is printed.")
    arguments = parser.parse_args()
    if arguments.interpret and arguments.only in _NEED_NO_GPU:
        parser.error(f"--only {arguments.only} runs no kernel, so it has nothing to --interpret")
    # It runs from a checkout, with nothing installed.
    paths = str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])
    os.environ |= {"TRITON_INTERPRET": str(int(arguments.interpret)), "HF_HUB_OFFLINE": "1"}
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    try:
        report.addHandler(logging.FileHandler(arguments.output, "w", "utf-8"))
    except OSError as error:
        parser.error(f"--output cannot be written: {error}")
    report.addHandler(logging.StreamHandler(sys.stdout))
    report.setLevel(logging.INFO)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, _interrupt)
    if arguments.only in _NEED_NO_GPU:
        return int(not _run([f"benchmarks.gpu.{arguments.only}"], None))
    if not _run(["benchmarks.gpu.device"], None):
        return 1
    parts = [part for name, part in (("checks", _check), ("timings", _time)) if arguments.only in (None, name)]
    verdicts = [part(None if arguments.interpret else time.monotonic() + _SECONDS) for part in parts]
    report.info("\n%s The report is in %s.", "All is well." if all(verdicts) else "Something failed.", arguments.output)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
