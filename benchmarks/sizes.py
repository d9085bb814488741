"""Races forerun in bf16, int8 and int4 against llama.cpp's weights of the same size, and against vLLM, through HTTP."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import contest, peers
from benchmarks.report import Report
from benchmarks.rows import DECODING, PROMPTS, STREAMS, THROUGHPUT, Goal, Lane, Prompts, Row
from benchmarks.servers import forerun
from deployments.cli.bench.comparison import SPECULATION_OFF
from engine.config import Config
from engine.resolve import resolve

RIVAL_SIZES = {"bf16": ("bf16",), "int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M")}
ROWS = ("plain", "prompts", "chat", "edit", "json", "streams")
SHORT_TURNS = 3  # times the waves, for plain decoding


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    contest.add_arguments(parser, ROWS)
    contest.add_out(parser, "build/sizes")
    peers.add_arguments(parser)
    add = parser.add_argument
    add("--sizes", nargs="+", choices=RIVAL_SIZES, default=list(RIVAL_SIZES), help="forerun's.")
    add("--gguf", required=True, help="The target's files, with {} in place of bf16, Q8_0, Q4_0 and Q4_K_M.")
    add("--vllm-python", type=Path, help="The Python of an environment with vLLM's CPU build. None leaves it out.")
    add("--vllm-flags", default="", help="More flags for vLLM.")
    arguments = parser.parse_args(words)
    peers.check_files(
        parser, arguments, [_gguf(arguments, each) for size in arguments.sizes for each in RIVAL_SIZES[size]]
    )
    return arguments


def _gguf(arguments: argparse.Namespace, size: str) -> Path:
    return Path(arguments.gguf.replace("{}", size))


def _rows_of(size: str, arguments: argparse.Namespace) -> dict[str, Row]:
    flags = [] if size == "bf16" else ["--quantization", size]
    flags += ["--speculative-model", arguments.draft_model] if arguments.draft_model else []
    ours = Lane("forerun", forerun(f"forerun-{size}", arguments.model, *flags))
    plain = replace(ours, name="forerun, speculation off", fields=SPECULATION_OFF)
    alone, batched = (
        [peers.llama_cpp(arguments, _gguf(arguments, each), slots, each) for each in RIVAL_SIZES[size]]
        for slots in (1, STREAMS)
    )
    every = [lane for lanes in alone for lane in lanes]
    # Sixteen streams fill the arithmetic, which leaves a draft model nothing to gain.
    plains, batches = [lane for lanes in alone for lane in lanes[:1]], [lane for lanes in batched for lane in lanes[:2]]
    crowd = [Goal(ours, batches, 1.5)]
    if size == "bf16" and arguments.vllm_python:
        crowd.append(Goal(ours, [peers.vllm(arguments.vllm_python, arguments.model, arguments.vllm_flags)], 1.2))
    drafting, chat = ([Goal(ours, every, ratio), Goal(ours, [plain], 1, exact=True)] for ratio in (1.5, 1.3))
    prompts, tokens = Prompts(arguments.waves, arguments.first_prompt), arguments.max_tokens
    short = replace(prompts, waves=SHORT_TURNS * prompts.waves).of("chat", max_tokens=tokens // 4, ignore_eos=True)
    return {
        "plain": Row(f"{size}, plain decoding", short, DECODING, [Goal(plain, plains, 1.1)]),
        "prompts": Row(f"{size}, long prompts", prompts.of("long", max_tokens=1), PROMPTS, [Goal(plain, plains, 1.5)]),
        "chat": Row(f"{size}, open chat", prompts.of("chat", max_tokens=tokens), DECODING, chat),
        "edit": Row(f"{size}, code edits", prompts.of("predicted-edit", max_tokens=tokens), DECODING, drafting),
        "json": Row(f"{size}, extraction to JSON", prompts.of("json", max_tokens=tokens), DECODING, drafting),
        "streams": Row(
            f"{size}, {STREAMS} streams", prompts.of("chat", STREAMS, max_tokens=tokens // 3), THROUGHPUT, crowd
        ),
    }


def make_rows(arguments: argparse.Namespace) -> list[Row]:
    return [
        row for size in arguments.sizes for name, row in _rows_of(size, arguments).items() if name in arguments.rows
    ]


def _add_bandwidths(report: Report, arguments: argparse.Namespace) -> None:
    if resolve(Config(arguments.model)).has_experts:  # a step reads only some of the weights
        return
    for size in arguments.sizes:
        log = arguments.out / f"forerun-{size}.log"
        rounded = re.search(r"the target takes ([\d,]+) MB", log.read_text()) if log.exists() else None
        if rounded or (size == "bf16" and _gguf(arguments, size).is_file()):
            weights = float(rounded[1].replace(",", "")) * 1e6 if rounded else _gguf(arguments, size).stat().st_size
            report.add_streaming(f"{size}, plain decoding", "forerun, speculation off", weights)


def main() -> int:
    arguments = parse_arguments()
    return contest.run(
        arguments.model,
        make_rows(arguments),
        arguments.out,
        every_rival=arguments.every_peer,
        conclude=lambda report: _add_bandwidths(report, arguments),
    )


if __name__ == "__main__":
    sys.exit(main())
