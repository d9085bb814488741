"""Times the worst cases with two engines in one process, which take turns step by step.

A shared machine changes its speed within seconds, so whole answers timed one after the other cannot resolve 3%.
Here both engines meet the same machine. The router, the metrics and Ray are left out.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, worst_cases
from benchmarks.rows import Row
from benchmarks.runner import Runner, run_waves


def measure(row: Row) -> bool:
    """Prints the row's line. Returns whether both engines gave the same answers."""
    seconds, drafted, accepted, same = [], 0, 0, True
    for on, off in run_waves([Runner(lane) for lane in row.lanes], row.waves):
        seconds.append((on.seconds, off.seconds))
        drafted, accepted = drafted + on.drafted, accepted + on.accepted
        same &= list(on.answers.values()) == list(off.answers.values())
    ratios = [plain / speculating for speculating, plain in seconds]
    speculating, plain = map(sum, zip(*seconds, strict=True))
    figures = f"{plain / speculating:.3f}× | {min(ratios):.3f} to {max(ratios):.3f} | {accepted} of {drafted}"
    print(f"| {row.title} | {len(ratios)} | {figures} | {'yes' if same else 'NO'} |", flush=True)
    return same


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    worst_cases.add_arguments(parser)
    arguments = parser.parse_args(words)
    print(machine.describe(), end="\n\n")
    print("| traffic | waves | against speculation off | by wave | draft tokens accepted | same answers |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        same = [measure(row) for row in worst_cases.make_rows(arguments, Path(folder))]
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main())
