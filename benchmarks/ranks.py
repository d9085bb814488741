"""Times plain decoding on two ranks of one core each against one rank on both cores, through HTTP."""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks import contest
from benchmarks.report import Report
from benchmarks.rows import DECODING, Goal, Lane, Prompts, Row
from benchmarks.servers import forerun
from deployments.cli.bench.command import at_least

RANKS = 2
GOAL = 0.8


def _lane(name: str, model: str, ranks: int) -> Lane:
    flags = "--tensor-parallel-size", str(ranks), "--speculative-config", json.dumps({"method": "none"})
    return Lane(name, forerun(f"ranks-{ranks}", model, "--kernels", "cpu", *flags))


def _add_shares(report: Report) -> None:
    """As the server's own start-up line gives them."""
    for line in (report.folder / f"ranks-{RANKS}.log").read_text(errors="replace").splitlines():
        if "of the target." in line:
            report.facts["weights"] = line.partition(" INFO ")[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="The target.")
    parser.add_argument("--waves", type=at_least(1), default=7, help="Prompts for each server.")
    parser.add_argument("--max-tokens", type=at_least(2), default=128, help="The length of each answer.")
    parser.add_argument("--out", type=Path, default=Path("build/ranks"), help="The folder for results and logs.")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:RANKS])  # the servers inherit it
    goal = Goal(_lane("two ranks", arguments.model, RANKS), [_lane("one rank", arguments.model, 1)], GOAL)
    waves = Prompts(arguments.waves).of("chat", max_tokens=arguments.max_tokens, ignore_eos=True)
    row = Row("open chat, speculation off", waves, DECODING, [goal])
    return contest.run(f"Ranks for {arguments.model}", [row], arguments.out, conclude=_add_shares)


if __name__ == "__main__":
    sys.exit(main())
