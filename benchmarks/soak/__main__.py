"""Soaks two replicas of a tiny model.

The exit status is 1 if an answer was wrong or lost, a block stayed held, or a process's memory kept growing.
"""

import argparse
import sys
import tempfile

from benchmarks.soak.clients import QUICK_MIX, slow_reader
from benchmarks.soak.neighbours import NEIGHBOURS
from benchmarks.soak.run import soak
from deployments.cli.bench.command import at_least
from test_support.models import write_tiny_model
from test_support.server import forerun_serve

FULL_MIX = (*QUICK_MIX, (slow_reader, 0.05), *((neighbour, 0.03) for neighbour in NEIGHBOURS))
FLAGS = "-dp=2", "--num-gpu-blocks-override=1200", "--disable-log-requests"  # a cache small enough to preempt


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--minutes", type=at_least(1), default=30, help="How long the traffic lasts.")
    parser.add_argument("--kill-every", type=at_least(30), default=180, help="Seconds between killed workers.")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        forerun_serve(write_tiny_model(folder, max_position_embeddings=4096), *FLAGS) as server,
    ):
        outcome = soak(server.wait_ready(), FULL_MIX, 60 * arguments.minutes, arguments.kill_every)
        names = "generation_tokens_total", "request_failovers_total", "num_preemptions_total"
        counters = ", ".join(f"{name} {server.metric(name):,.0f}" for name in names)
    outcome.failures += outcome.memory.leaks()
    print(*outcome.failures[-10:], sep="\n")
    print(f"{outcome.visits.total():,} good visits: {dict(outcome.visits)}.")
    print(f"{outcome.kills} workers killed, {len(outcome.failures)} failures. The surviving replicas: {counters}.\n")
    print(outcome.memory.table())
    return bool(outcome.failures)


if __name__ == "__main__":
    sys.exit(main())
