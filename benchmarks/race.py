"""Races forerun against its own plain decoding and against llama.cpp, through HTTP."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import contest, machine, peers
from benchmarks.report import Report
from benchmarks.rows import DECODING, PROMPTS, STREAMS, THROUGHPUT, Goal, Lane, Prompts, Row
from benchmarks.servers import forerun
from deployments.cli.bench.comparison import SPECULATION_OFF
from engine.config import Config
from engine.resolve import resolve

# In this order, no more than two of forerun's servers are ever in memory.
ROWS = ("plain", "chat", "sampled", "edit", "json", "prompts", "four", "streams", "grammar")
PLAIN_ROW = "plain decoding"
SHORT_TURNS = 5  # times the waves, with shorter answers, where the ratio is close to 1 and the noise matters more
PLAIN = "forerun, speculation off"


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    contest.add_arguments(parser, ROWS)
    contest.add_out(parser, "build/race")
    peers.add_arguments(parser)
    parser.add_argument("--gguf", type=Path, help="The target's weights, in the dtype that forerun serves.")
    arguments = parser.parse_args(words)
    peers.check_files(parser, arguments, [arguments.gguf])
    return arguments


class Race:
    """The lanes, and a method for each of `ROWS`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        model, draft = arguments.model, arguments.draft_model
        self._prompts = Prompts(arguments.waves, arguments.first_prompt)
        self._short_turns = Prompts(SHORT_TURNS * arguments.waves, arguments.first_prompt)
        self._has_draft = bool(draft)
        self._tokens: int = arguments.max_tokens
        self._default = Lane("forerun, no flags", forerun("forerun", model))
        self._drafted = Lane("forerun, draft model", forerun("forerun-draft", model, "--speculative-model", draft))
        self._lookup = Lane(
            "forerun, grammar and lookup", forerun("forerun-ngram", model, "--speculative-model", "ngram")
        )
        self._plain = Lane(PLAIN, self._default.server, SPECULATION_OFF)
        self._peers = peers.llama_cpp(arguments, arguments.gguf, slots=1)
        self._batch_peers = peers.llama_cpp(arguments, arguments.gguf, STREAMS)

    def plain(self) -> Row:
        waves = self._short_turns.of("chat", max_tokens=self._tokens // 4, ignore_eos=True)
        return Row(PLAIN_ROW, waves, DECODING, [Goal(self._plain, self._peers[:1], 1.15)])

    def chat(self) -> Row:
        goals = [*self._gains(self._default, 1.5, 1.2), *self._gains(self._drafted, 1.8, 1.5)]
        return Row("open chat", self._prompts.of("chat", max_tokens=self._tokens), DECODING, goals)

    def sampled(self) -> Row:
        waves = self._prompts.of("chat", max_tokens=self._tokens, temperature=0.8, top_k=0, top_p=1, min_p=0)
        return Row("open chat at temperature 0.8", waves, DECODING, self._gains(self._drafted, 1.5, 1.3))

    def edit(self) -> Row:
        ratio = 4.5 if machine.has_avx512_bf16() else 3.0
        predicted = replace(self._default, name="forerun, prediction", predicts=True)
        goals = [
            *self._gains(self._default, ratio, 1.5),
            *self._gains(self._drafted, ratio, 1.5),
            Goal(predicted, [self._plain], 3.5, exact=True),
        ]
        return Row("code edits", self._prompts.of("predicted-edit", max_tokens=self._tokens), DECODING, goals)

    def json(self) -> Row:
        goals = [*self._gains(self._default, 2.5, 1.5), *self._gains(self._drafted, 2.5, 1.5)]
        return Row("extraction to JSON", self._prompts.of("json", max_tokens=self._tokens), DECODING, goals)

    def prompts(self) -> Row:
        goal = Goal(self._plain, self._peers[:1], 1.5)
        return Row("long prompts", self._prompts.of("long", max_tokens=1), PROMPTS, [goal])

    def four(self) -> Row:
        """If four rows cost 1.2 times one, each of four streams runs at 1 / 1.2 of the speed of one alone."""
        goal = Goal(replace(self._plain, name=f"{PLAIN}, 4 streams"), [replace(self._plain, streams=1)], 0.834)
        waves = self._short_turns.of("chat", 4, max_tokens=self._tokens // 4, ignore_eos=True)
        return Row("a step of 4 rows", waves, DECODING, [goal])

    def streams(self) -> Row:
        goals = [
            Goal(self._default, [self._plain], 0.97, exact=True),
            Goal(self._default, self._batch_peers, 1.2),
            Goal(self._plain, self._batch_peers[:1], 1.0),
        ]
        return Row(
            f"{STREAMS} streams", self._prompts.of("chat", STREAMS, max_tokens=self._tokens // 3), THROUGHPUT, goals
        )

    def grammar(self) -> Row:
        plain = replace(self._plain, server=self._lookup.server)
        free = Lane(f"{PLAIN}, no schema", plain.server, {**SPECULATION_OFF, "response_format": None})
        goals = [Goal(self._lookup, [plain], 1.3, exact=True), Goal(plain, [free], 0.97)]
        return Row("JSON without a model's drafts", self._prompts.of("json", max_tokens=self._tokens), DECODING, goals)

    def _gains(self, lane: Lane, over_plain: float, over_peers: float) -> list[Goal]:
        if lane is self._drafted and not self._has_draft:
            return []
        return [Goal(lane, [self._plain], over_plain, exact=True), Goal(lane, self._peers, over_peers)]


def make_rows(arguments: argparse.Namespace) -> list[Row]:
    race = Race(arguments)
    return [row for name in ROWS if name in arguments.rows and (row := getattr(race, name)()).goals]


def _add_bandwidth(report: Report, model: str, weights: Path | None) -> None:
    if weights and weights.is_file() and not resolve(Config(model)).has_experts:
        report.add_streaming(PLAIN_ROW, PLAIN, weights.stat().st_size)


def main() -> int:
    arguments = parse_arguments()
    return contest.run(
        arguments.model,
        make_rows(arguments),
        arguments.out,
        every_rival=arguments.every_peer,
        conclude=lambda report: _add_bandwidth(report, arguments.model, arguments.gguf),
    )


if __name__ == "__main__":
    sys.exit(main())
