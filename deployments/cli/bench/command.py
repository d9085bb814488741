"""The command line of `forerun bench`."""

import argparse
import asyncio
import json
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from deployments.cli.bench import tables
from deployments.cli.bench.client import Client, connect
from deployments.cli.bench.comparison import play_both
from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.json_lines import read_lines
from deployments.cli.bench.questions import holds_questions, parse_questions, sample_questions
from deployments.cli.bench.summary import Summary, summarize
from deployments.cli.bench.traffic import Pace, play
from deployments.cli.bench.workloads import (
    DEFAULT_WORKLOADS,
    WARM_UP,
    WORKLOADS,
    Episode,
    parse_requests,
    read_conversations,
)

DEFAULT_EPISODES = 4
CHART_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="The server. Default: %(default)s.")
    add("--model", help="The model to ask for. Default: the server's first.")
    add("--api-key", help="Sent as a bearer token.")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--workload", nargs="+", choices=list(WORKLOADS), help="Built-in workloads. Default: all but tools.")
    source("--file", type=Path, help="A JSON Lines file, or .gz, of request bodies or of Spec-Bench's questions.")
    source("--replay", type=Path, help="Your own conversations, one a line, each sent turn by turn.")
    add("--num-prompts", type=at_least(1), help="Prompts a workload. Default: 4, or two a stream, or the whole file.")
    add("--seed", type=at_least(0), help="Chooses the sample of Spec-Bench's questions, and its order. Default: 0.")
    add("--concurrency", type=at_least(1), help="Most requests at once. Default: 1, or any number with --request-rate.")
    add("--request-rate", type=at_least(0.001), help="Arrivals a second, at random intervals.")
    add("--temperature", type=at_least(0.0), help="For every request. Default: the request's own, or else 0.")
    add("--max-tokens", type=at_least(1), help="For every request. Default: the request's own.")
    add("--no-compare", action="store_true", help="Against forerun, skip the run with speculation off.")
    add("--share-salt", action="store_true", help="Let forerun learn from a workload's earlier prompts, as in service.")
    add("--json", type=Path, help="Write the figures to this file.")
    add("--chart", type=Path, help="Draw decoding speeds into this .png, .svg or .pdf file.")


def at_least(minimum: float) -> Callable[[str], float]:
    """An argument type: a finite number of the same type as `minimum`."""

    def number(text: str) -> float:
        value = type(minimum)(text)
        if not minimum <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return value

    return number


def run(arguments: argparse.Namespace) -> int:
    """Returns 0 if every request was answered and no answer differed, 1 if not, and 2 if nothing could be timed."""
    log = Console(stderr=True, markup=False, highlight=False, emoji=False)
    try:
        _check_outputs(arguments)
        return asyncio.run(_bench(arguments, log))
    except (BenchError, OSError) as error:
        log.print(f"forerun bench: {error}", soft_wrap=True)
        return 2
    except KeyboardInterrupt:
        return 130


def _check_outputs(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise BenchError(f"Cannot write {path}: it must be a file in a folder that exists.")
    if arguments.chart and arguments.chart.suffix.lower() not in CHART_SUFFIXES:
        raise BenchError(f"--chart must end in one of {', '.join(CHART_SUFFIXES)}.")


async def _bench(arguments: argparse.Namespace, log: Console) -> int:
    pace = Pace(arguments.concurrency or (None if arguments.request_rate else 1), arguments.request_rate)
    workloads = _workloads(arguments)
    summaries: list[Summary] = []
    async with connect(arguments.url, arguments.model, arguments.api_key) as client:
        # A failure here is left for the real requests to report: the server may just lack a chat template.
        await play(client, [WARM_UP], Pace())
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=log, refresh_per_second=1) as bar:
            for name, available in workloads.items():
                episodes = _prepare(available, arguments)
                if len(episodes) > len(available) and (arguments.share_salt or not client.is_forerun):
                    log.print(f"{name} has only {len(available)} prompts; the server may answer repeats from a cache.")
                summaries.append(await _measure(client, name, episodes, pace, not arguments.no_compare, bar))
    tables.show(summaries, Console())
    _save(summaries, client.model, pace, arguments)
    return 0 if all(summary.passed for summary in summaries) else 1


def _workloads(arguments: argparse.Namespace) -> dict[str, list[Episode]]:
    lines = read_lines(arguments.file) if arguments.file else None
    if lines and holds_questions(lines):
        # All of them, in an order of which any beginning is a sample.
        questions = sample_questions(parse_questions(lines), len(lines), arguments.seed or 0)
        return {arguments.file.name: [question.episode() for question in questions]}
    if arguments.seed is not None:
        raise BenchError("--seed chooses among Spec-Bench's questions, so it needs a --file of them.")
    if lines:
        return {arguments.file.name: parse_requests(lines)}
    if arguments.replay:
        return {arguments.replay.name: read_conversations(arguments.replay)}
    return {name: WORKLOADS[name]() for name in arguments.workload or DEFAULT_WORKLOADS}


def _prepare(episodes: Sequence[Episode], arguments: argparse.Namespace) -> list[Episode]:
    """Give each a seed, so that sampled answers can be compared too."""
    own = arguments.file or arguments.replay
    default = len(episodes) if own else max(DEFAULT_EPISODES, 2 * (arguments.concurrency or 1))
    fields = {}
    if arguments.temperature is not None:
        fields["temperature"] = arguments.temperature
    if arguments.max_tokens is not None:
        fields |= {"max_tokens": arguments.max_tokens, "max_completion_tokens": None}
    salt = secrets.token_hex(16) if arguments.share_salt else None
    return [
        replace(episode, salt=salt).with_fields({"temperature": 0, "seed": seed, **episode.body, **fields})
        for seed, episode in enumerate(islice(cycle(episodes), arguments.num_prompts or default))
    ]


async def _measure(
    client: Client, name: str, episodes: Sequence[Episode], pace: Pace, compare: bool, bar: Progress
) -> Summary:
    both = compare and client.is_forerun
    advance = partial(bar.advance, bar.add_task(escape(name), total=len(episodes) * (2 if both else 1)))
    if both:
        return summarize(name, *await play_both(client, episodes, pace, advance))
    return summarize(name, await play(client, episodes, pace, advance))


def _save(summaries: Sequence[Summary], model: str, pace: Pace, arguments: argparse.Namespace) -> None:
    if arguments.json:
        report = {"model": model, **asdict(pace), "workloads": [asdict(summary) for summary in summaries]}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if arguments.chart:
        from deployments.cli.bench import chart  # matplotlib is slow to import, and every command imports this module

        panels = {summary.workload: _decoding_bars(summary) for summary in summaries}
        chart.draw(panels, f"{model}: median decoding tokens/s", arguments.chart)


def _decoding_bars(summary: Summary) -> dict[str, float]:
    sides = {"as served": summary.served, "speculation off": summary.plain}
    return {name: figures.decoding_rate.p50 for name, figures in sides.items() if figures and figures.decoding_rate}
