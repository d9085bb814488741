"""Runs rows: each wave goes to every lane in turn, and the order reverses from wave to wave."""

import argparse
import asyncio
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import machine
from benchmarks.report import Report
from benchmarks.results import Results
from benchmarks.rows import Lane, Row
from benchmarks.servers import Servers
from deployments.cli.bench.command import at_least
from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.traffic import Pace, Played, Run, play
from deployments.cli.bench.workloads import Episode
from deployments.cli.processes import interrupt_on_signals


def add_arguments(parser: argparse.ArgumentParser, rows: Sequence[str]) -> None:
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="The target.")
    add(
        "--draft-model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="A small model with its tokenizer, or '' if there is none.",
    )
    add("--rows", nargs="+", choices=rows, default=rows, help="What to measure.")
    add("--waves", type=at_least(1), default=3, help="Prompts a row, or sets of them where several streams run.")
    add("--first-prompt", type=at_least(0), help="Start at this prompt of each workload, instead of using the last.")
    add("--max-tokens", type=at_least(6), default=112, help="The length at which a single stream's answer is cut.")


def add_out(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--out", type=Path, default=Path(default), help="The folder for results and the servers' logs.")


def run(
    title: str,
    rows: Sequence[Row],
    out: Path,
    *,
    every_rival: bool = True,
    conclude: Callable[[Report], None] = lambda report: None,
) -> int:
    """Saves after every turn. Returns 1 if a request failed or an answer differed; a missed goal is only reported."""
    out.mkdir(parents=True, exist_ok=True)
    servers = Servers(out)
    report = Report(out, title, servers.footprints, {"processor": machine.describe()})
    interrupt_on_signals()
    try:
        asyncio.run(_run_rows(rows, servers, report, every_rival))
    except KeyboardInterrupt:
        return 130
    finally:
        servers.keep_only(())
    report.add_bandwidth()
    conclude(report)
    report.save()
    report.draw()
    print(report.markdown())
    differed = any(verdict.identical is False for results in report.results for verdict in results.verdicts())
    return int(differed or any(results.errors for results in report.results))


async def _run_rows(rows: Sequence[Row], servers: Servers, report: Report, every_rival: bool) -> None:
    for index, row in enumerate(rows):
        results, lanes = Results(row), row.lanes
        report.results.append(results)
        # Rivals are too many to stay in memory, so one lives only while it is in the running.
        lasting = {lane.server for later in rows[index + 1 :] for lane in later.lanes if not later.is_rival(lane)}
        for number, wave in enumerate(row.waves):
            for lane in reversed(lanes) if number % 2 else lanes:
                servers.keep_only(lasting | {each.server for each in lanes})
                run = await _take_turn(servers, lane, wave)
                results.runs[lane.name].append(run)
                results.bandwidths[lane.name].append(machine.read_bandwidth())
                report.save()
                outcome = run.errors[0] if run.errors else f"{row.figure.of(run) or 0:.1f} in {run.seconds:.1f} s"
                print(f"{row.title}, wave {number + 1}, {lane.name}: {outcome}", file=sys.stderr)
                if number == 0 and not every_rival:
                    outpaced = results.outpaced()
                    lanes = [each for each in lanes if each not in outpaced]


async def _take_turn(servers: Servers, lane: Lane, wave: Sequence[Episode]) -> Run:
    try:
        async with servers.turn(lane.server) as client:
            return await play(client, lane.adapt(wave), Pace(concurrency=None))
    except BenchError as error:
        return Run([Played(error=str(error))])
