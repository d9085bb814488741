"""Starts four command lines from real deployments on small models, and serves their traffic at full size.

Each server listens on a free port of loopback. The exit status is 0 if every answer is right.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from benchmarks import machine
from benchmarks.deployments.cases import CASES, FULL, SHORT, Case
from benchmarks.deployments.outcome import Outcome, faults, serve_traffic
from benchmarks.rows import DECODING
from benchmarks.servers import Server, forerun
from deployments.cli.bench.errors import BenchError
from deployments.cli.processes import interrupt_on_signals

HEADER = (
    *("case", "longest prompt", "answers' tokens", "longest accepted draft"),
    *("tokens/s a stream after the first: on, off", "seconds in all: on, off", "answers"),
)


async def run(name: str, case: Case, logs: Path) -> Outcome:
    server = Server(forerun(name, *case.words), logs / f"{name}.log")
    try:
        await server.wait_until_ready()
        return await serve_traffic(server.url, case)
    finally:
        server.stop()


def figures(outcome: Outcome) -> list[str]:
    runs, timings = (outcome.served, outcome.plain), outcome.served.timings
    return [
        f"{max((timing.prompt_tokens for timing in timings), default=0):,}",
        f"{sum(timing.completion_tokens for timing in timings):,} in {len(timings)}",
        str(outcome.longest_accepted),
        ", ".join(f"{rate:,.0f}" if (rate := DECODING.of(run)) else "-" for run in runs),
        ", ".join(f"{run.seconds:.1f}" for run in runs),
    ]


def main() -> int:
    cases = {make.__name__: make for make in CASES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases), help="What to run.")
    parser.add_argument("--short", action="store_true", help="Use the sizes of the tests.")
    parser.add_argument("--out", type=Path, default=Path("build/deployments"), help="The folder for the servers' logs.")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    interrupt_on_signals()
    print(f"{machine.describe()}\n\n| {' | '.join(HEADER)} |\n|{' --- |' * len(HEADER)}", flush=True)
    failed = False
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            case = cases[name](Path(folder), SHORT if arguments.short else FULL)
            outcome = asyncio.run(run(name, case, arguments.out))
        wrong = " ".join(dict.fromkeys(faults(case, outcome)))
        failed |= bool(wrong)
        print(f"| {' | '.join([name, *figures(outcome), wrong or 'right, and the same'])} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
