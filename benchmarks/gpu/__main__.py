"""Check the Triton kernels and the engine on this machine's GPU, then time them. Needs no network."""

import argparse
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECKS = ROOT / "tests" / "kernels" / "gpu" / "checks"
_SECONDS = 570  # on a GPU, for the checks and again for the timings
_NEED_NO_GPU = "counts", "host"

report = logging.getLogger("report")


def _run(arguments: Sequence[str], deadline: float | None) -> bool:
    """In a process of its own, so that a fault of the device spoils no other part."""
    command = [sys.executable, "-u", "-m", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:

        def stop() -> None:
            report.info("%s is stopped, as it ran out of time. A second run finds its kernels compiled.", arguments[0])
            process.kill()

        timer = threading.Timer(deadline - time.monotonic() if deadline else threading.TIMEOUT_MAX, stop)
        timer.daemon = True
        timer.start()
        for line in process.stdout or ():
            report.info("%s", line.rstrip())
        timer.cancel()
    return process.returncode == 0


def _check(deadline: float | None) -> bool:
    """Most of the time goes to compiling, so files run side by side. The engine's measures free memory, and is last."""
    options = "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--confcutdir={CHECKS}"
    engine, processes = CHECKS / "check_engine.py", max(1, len(os.sched_getaffinity(0)) // 2)
    files = [str(path) for path in sorted(CHECKS.glob("check_*.py")) if path != engine]
    groups = [[*options, *files[first::processes]] for first in range(min(processes, len(files)))]
    with ThreadPoolExecutor(processes) as pool:
        verdicts = list(pool.map(partial(_run, deadline=deadline), groups))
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
