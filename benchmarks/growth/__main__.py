"""Measures CPU time and peak memory at a usual size and at ten times that, and then at and past each limit.

The exit status is 1 if memory grows faster than the size, or a request at a limit takes too much of it.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter

from benchmarks.growth.cases import CONTEXT, EXTREMES, GROWING, Extreme, Growing
from benchmarks.growth.probe import Probe, start_probe
from engine.config import Config, SpeculativeConfig
from test_support.models import write_tiny_model

FACTOR = 10
MOST_GROWTH = 1.5 * FACTOR
MOST_BYTES = 768 << 20  # for anything at a limit
_NOISE_BYTES = 2 << 20  # a smaller peak may come from memory that the process already had
_REPEATS = 3  # of the usual size, which is too quick to time alone


def grows_too_fast(usual_bytes: int, large_bytes: int) -> bool:
    return large_bytes > MOST_GROWTH * max(usual_bytes, _NOISE_BYTES)


def _growth_row(probe: Probe, case: Growing, failed: list[str]) -> str:
    usual, responses = probe.measure([case.job(case.usual) for _ in range(_REPEATS)])
    large, more = probe.measure([case.job(case.usual * FACTOR)])
    for response in responses + more:
        if response.is_error:
            raise SystemExit(f"{case.name}: {response.text}")
    if grows_too_fast(usual.peak_bytes, large.peak_bytes):
        failed.append(case.name)
    return (
        f"| {case.name} | {case.usual:,} → {case.usual * FACTOR:,} "
        f"| {usual.seconds * 1e3:,.0f} → {large.seconds * 1e3:,.0f} | {large.seconds / usual.seconds:.1f}× "
        f"| {usual.peak_bytes / 2**20:,.1f} → {large.peak_bytes / 2**20:,.1f} |"
    )


def _extreme_row(probe: Probe, case: Extreme, failed: list[str]) -> str:
    spent, responses = probe.measure([case.job()])
    if spent.peak_bytes > MOST_BYTES:
        failed.append(case.name)
    statuses = Counter(response.status_code for response in responses)
    answers = ", ".join(f"{count} × {status}".removeprefix("1 × ") for status, count in sorted(statuses.items()))
    return (
        f"| {case.name} | {answers} | {spent.seconds * 1e3:,.0f} | {spent.peak_bytes / 2**20:,.0f} "
        f"| {spent.pause_seconds * 1e3:,.0f} |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Run the cases whose name holds this text.")
    only = parser.parse_args().only
    random.seed(0)
    failed: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        write_tiny_model(folder, max_position_embeddings=CONTEXT, **shape)
        # Drafts of a fixed length, or the work would follow the machine's load.
        speculation = SpeculativeConfig(method="suffix", adaptive=False, num_speculative_tokens=2)
        config = Config(folder, kernels="cpu", num_gpu_blocks_override=CONTEXT // 8, speculative_config=speculation)
        with start_probe(config) as probe:
            print("| what grows | size | CPU, ms | growth | peak memory, MiB |", "| --- " * 5 + "|", sep="\n")
            for growing in (case for case in GROWING if only in case.name):
                print(_growth_row(probe, growing, failed), flush=True)
            print(
                "\n| request | answer | CPU, ms | peak memory, MiB | longest pause, ms |", "| --- " * 5 + "|", sep="\n"
            )
            for extreme in (case for case in EXTREMES if only in case.name):
                print(_extreme_row(probe, extreme, failed), flush=True)
    if failed:
        print(f"\nToo much memory: {'; '.join(failed)}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
