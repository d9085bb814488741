"""What an idle server takes: `python -m benchmarks.footprint [--command OTHER/.venv/bin/forerun ...]`.

Memory is PSS, which divides each shared page among the processes that map it, so that the figures add up. Any other
process that has the same libraries loaded lowers them.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.servers import Server, Setting, forerun
from deployments.cli.bench.errors import BenchError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MIB = 1 << 20
_ROLES = {  # by what the command line holds; the raylet's quotes those of its children
    "raylet": r"^\S*/raylet ",
    "GCS": r"^\S*/gcs_server ",
    "worker": r"^ray::(Worker|Follower)Actor",
    "router": r"^ray::ServeReplica:.*:Router",
    "scheduler": r"^ray::ServeReplica:.*:Scheduler",
    "Serve's controller": r"^ray::ServeController",
    "idle Ray workers": r"^ray::IDLE",
    "dashboard agent": r"DashboardAgent|dashboard/agent\.py",
    "runtime env agent": r"RuntimeEnvAgent|runtime_env/agent/",
    "dashboard head": r"dashboard/dashboard\.py",
    "log monitor": r"/log_monitor\.py",
    "autoscaler monitor": r"/monitor\.py",
    "grammar compiler": r"engine\.grammar",
    "driver": r" serve ",
}


class Sample(NamedTuple):
    ready_seconds: float
    processes: int
    mebibytes: Counter[str]


def role(command_line: str) -> str:
    return next((name for name, pattern in _ROLES.items() if re.search(pattern, command_line)), "others")


async def measure(setting: Setting, idle_seconds: float, log: Path) -> Sample:
    server = Server(setting, log)
    try:
        ready_seconds = await server.wait_until_ready()
        await asyncio.sleep(idle_seconds)
        processes = [process for process in server.processes() if process.status() != psutil.STATUS_ZOMBIE]
        mebibytes: Counter[str] = Counter()
        for process in processes:
            mebibytes[role(" ".join(process.cmdline()))] += round(process.memory_full_info().pss / _MIB)
        return Sample(ready_seconds, len(processes), mebibytes)
    finally:
        server.stop()


def table(samples: dict[str, list[Sample]]) -> str:
    """Medians, in a column for each command."""
    roles = sum((sample.mebibytes for column in samples.values() for sample in column), Counter[str]())
    rows = {
        name: [[each.mebibytes[name] for each in column] for column in samples.values()]
        for name, _ in roles.most_common()
    }
    rows["**all, MiB**"] = [[each.mebibytes.total() for each in column] for column in samples.values()]
    rows["processes"] = [[each.processes for each in column] for column in samples.values()]
    lines = [["idle, MiB of PSS", *samples], ["---"] * (len(samples) + 1)]
    lines += [[name, *(f"{statistics.median(cell):,.0f}" for cell in cells)] for name, cells in rows.items()]
    seconds = (statistics.median(each.ready_seconds for each in column) for column in samples.values())
    lines.append(["seconds until ready", *(f"{each:.1f}" for each in seconds)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--command", action="append", default=[], type=Path, help="Another installation's `forerun`.")
    parser.add_argument("--rounds", type=int, default=3, help="Starts of each command, taken in turns.")
    parser.add_argument("--idle-seconds", type=float, default=20, help="Between being ready and being measured.")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for command in options.command:
        if not command.is_file():
            parser.error(f"--command {command} is no file")
    # Without its PYTHONPATH, another installation cannot import this checkout's packages.
    others = (
        Setting(str(command), ("env", "-u", "PYTHONPATH", str(command.absolute()), "serve", options.model))
        for command in options.command
    )
    settings = [*others, forerun("this checkout", options.model)]
    samples: dict[str, list[Sample]] = {setting.name: [] for setting in settings}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        try:
            for setting in settings * options.rounds:
                samples[setting.name].append(asyncio.run(measure(setting, options.idle_seconds, Path(log.name))))
        except BenchError:
            print(f"A server did not start:\n{Path(log.name).read_text(errors='replace')}", file=sys.stderr)
            return 1
    print(table(samples))
    return 0


if __name__ == "__main__":
    sys.exit(main())
