"""Measures draft trees on Spec-Bench's questions, in one process: tokens a step at a fixed size, and speed."""

import argparse
import copy
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import machine
from benchmarks.rows import Lane
from benchmarks.runner import Runner, Tally, run_waves
from benchmarks.servers import forerun
from deployments.cli.bench.command import at_least
from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.questions import read_questions, sample_questions
from deployments.cli.bench.workloads import Episode

_SALT = "trees"  # one for all, so that a request gains from those before it, as in service
_FIXED_DEPTH = 16


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("file", type=Path, help="Spec-Bench's questions.")
    add("part", choices=("size", "speed"), help="Tokens a step at fixed sizes, or trees against chains and no drafts.")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="The target.")
    add("--quantization", choices=("int8", "int4"), help="Of the target.")
    add("--speculative-config", type=json.loads, default={}, help="As for `forerun serve`.")
    add("--num-prompts", type=at_least(1), default=13, help="13 are one of each category.")
    add("--seed", type=int, default=0, help="Of the sample.")
    add("--max-tokens", type=at_least(2), default=96, help="The length at which an answer is cut.")
    add(
        "--rows", nargs="+", type=at_least(2), default=[16, 64], help="For `size`: a step's, the last token's included."
    )
    add("--warm", type=at_least(0), default=0, help="For `size`: tokens of other answers first, at the first size.")
    arguments = parser.parse_args(words)
    try:
        questions = read_questions(arguments.file)
        sample_questions(questions, arguments.num_prompts)
    except BenchError as error:
        parser.error(str(error))
    episodes = [
        question.episode(arguments.max_tokens).with_fields({"temperature": 0})
        for question in sample_questions(questions, len(questions), arguments.seed)
    ]
    arguments.sample, arguments.others = episodes[: arguments.num_prompts], episodes[: arguments.num_prompts - 1 : -1]
    return arguments


def _lane(arguments: argparse.Namespace, **speculation: object) -> Lane:
    settings = speculation if speculation.get("method") == "none" else arguments.speculative_config | speculation
    rounding = ("--quantization", arguments.quantization) if arguments.quantization else ()
    return Lane("", forerun("", arguments.model, *rounding, "--speculative-config", json.dumps(settings)))


def _fixed(arguments: argparse.Namespace, rows: int) -> Lane:
    return _lane(arguments, adaptive=False, tree_rows=rows - 1, num_speculative_tokens=_FIXED_DEPTH)


def _answer(runners: Sequence[Runner], episodes: Sequence[Episode]) -> Iterator[list[Tally]]:
    """One question after another, each in every engine."""
    for episode, tallies in zip(episodes, run_waves(runners, [[each] for each in episodes]), strict=True):
        rates = (f"{t.decoded} tokens in {t.steps} steps and {t.decoding_seconds:.1f} s" for t in tallies)
        print(f"{episode.category}: {'; '.join(rates)}", file=sys.stderr, flush=True)
        yield tallies


def _drafts(tallies: Sequence[Tally]) -> str:
    steps = max(1, sum(tally.steps for tally in tallies))
    return f"{sum(t.decoded for t in tallies) / steps:.2f} | {1 + sum(t.rows for t in tallies) / steps:.1f}"


def _texts(tallies: Sequence[Tally]) -> list[list[int]]:
    return [answer for tally in tallies for answer in tally.answers.values()]


def measure_sizes(arguments: argparse.Namespace) -> list[Sequence[Tally]]:
    proposers, warmed = None, 0
    if arguments.warm:
        runner = Runner(_fixed(arguments, arguments.rows[0]), _SALT)
        for (tally,) in _answer([runner], arguments.others):
            if (warmed := warmed + tally.decoded) >= arguments.warm:
                break
        proposers = runner.proposers
    print(
        f"After {warmed:,} tokens of other answers.\n\n| most rows | tokens a step | rows a step |\n| --- | --- | --- |"
    )
    results: list[Sequence[Tally]] = []
    for rows in arguments.rows:
        runner = Runner(_fixed(arguments, rows), _SALT, copy.deepcopy(proposers))
        results.append([tally for (tally,) in _answer([runner], arguments.sample)])
        print(f"| {rows} | {_drafts(results[-1])} |", flush=True)
    return results


def measure_speed(arguments: argparse.Namespace) -> list[Sequence[Tally]]:
    lanes = {
        "none": _lane(arguments, method="none"),
        "chains": _lane(arguments, tree_rows=0),
        "trees": _lane(arguments),
    }
    runners = [Runner(lane, _SALT) for lane in lanes.values()]
    results: list[Sequence[Tally]] = list(zip(*_answer(runners, arguments.sample), strict=True))
    seconds = [sum(tally.decoding_seconds for tally in tallies) for tallies in results]
    print("| drafts | tokens/s | against none | tokens a step | rows a step |\n| --- | --- | --- | --- | --- |")
    for name, tallies, own in zip(lanes, results, seconds, strict=True):
        rate = sum(tally.decoded for tally in tallies) / own
        print(f"| {name} | {rate:.1f} | {seconds[0] / own:.2f}× | {_drafts(tallies)} |")
    return results


def main(words: Sequence[str] | None = None) -> int:
    """Returns 1 if two settings gave different answers."""
    arguments = parse_arguments(words)
    print(machine.describe(), end="\n\n")
    first, *rest = (measure_sizes if arguments.part == "size" else measure_speed)(arguments)
    same = all(_texts(tallies) == _texts(first) for tallies in rest)
    print("\nAll gave the same answers." if same else "\nTHE ANSWERS DIFFER.")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
