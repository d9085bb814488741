"""Measures CPU time and peak memory at a usual size and at ten times that, and then at and past each limit."""

import argparse
import random
import tempfile
from collections import Counter

from benchmarks.growth.cases import CONTEXT, EXTREMES, GROWING, Extreme, Growing
from benchmarks.growth.probe import Probe, start_probe
from engine.config import Config, SpeculativeConfig
from test_support.models import write_tiny_model

FACTOR = 10
_REPEATS = 3  # of the usual size, which is too quick to time alone


def _growth_row(probe: Probe, case: Growing) -> str:
    usual, responses = probe.measure([case.job(case.usual) for _ in range(_REPEATS)])
    large, more = probe.measure([case.job(case.usual * FACTOR)])
    for response in responses + more:
        if response.is_error:
            raise SystemExit(f"{case.name}: {response.text}")
    return (
        f"| {case.name} | {case.usual:,} → {case.usual * FACTOR:,} "
        f"| {usual.seconds * 1e3:,.0f} → {large.seconds * 1e3:,.0f} | {large.seconds / usual.seconds:.1f}× "
        f"| {usual.peak_bytes / 2**20:,.1f} → {large.peak_bytes / 2**20:,.1f} |"
    )


def _extreme_row(probe: Probe, case: Extreme) -> str:
    spent, responses = probe.measure([case.job()])
    statuses = Counter(response.status_code for response in responses)
    answers = ", ".join(f"{count} × {status}".removeprefix("1 × ") for status, count in sorted(statuses.items()))
    return (
        f"| {case.name} | {answers} | {spent.seconds * 1e3:,.0f} | {spent.peak_bytes / 2**20:,.0f} "
        f"| {spent.pause_seconds * 1e3:,.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Run the cases whose name holds this text.")
    only = parser.parse_args().only
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        write_tiny_model(folder, max_position_embeddings=CONTEXT, **shape)
        # Drafts of a fixed length, or the work would follow the machine's load.
        speculation = SpeculativeConfig(method="suffix", adaptive=False, num_speculative_tokens=2)
        config = Config(folder, kernels="cpu", num_gpu_blocks_override=CONTEXT // 8, speculative_config=speculation)
        with start_probe(config) as probe:
            print("| what grows | size | CPU, ms | growth | peak memory, MiB |", "| --- " * 5 + "|", sep="\n")
            for growing in (case for case in GROWING if only in case.name):
                print(_growth_row(probe, growing), flush=True)
            print(
                "\n| request | answer | CPU, ms | peak memory, MiB | longest pause, ms |", "| --- " * 5 + "|", sep="\n"
            )
            for extreme in (case for case in EXTREMES if only in case.name):
                print(_extreme_row(probe, extreme), flush=True)


if __name__ == "__main__":
    main()
