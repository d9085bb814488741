"""The other servers that forerun races, in each of their settings."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine
from benchmarks.rows import STREAMS, Lane
from benchmarks.servers import Setting


def _lookup(match: int, length: int) -> tuple[str, ...]:
    return "--spec-ngram-simple-size-n", str(match), "--spec-ngram-simple-size-m", str(length)


def _draft(length: int, least_chance: float) -> tuple[str, ...]:
    return "--spec-draft-n-max", str(length), "--spec-draft-p-min", str(least_chance)


# llama.cpp's `--spec-type`, and the flags that go with it.
SETTINGS = {
    "plain": ("none", ()),
    "lookup": ("ngram-simple", _lookup(5, 24)),
    "short-lookup": ("ngram-simple", _lookup(3, 7)),
    "draft": ("draft-simple", _draft(8, 0.5)),
    "chained": ("ngram-simple,draft-simple", (*_lookup(5, 24), *_draft(8, 0.5))),
    "short-chained": ("ngram-simple,draft-simple", (*_lookup(4, 11), *_draft(3, 0.75))),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--llama-server", type=Path, help="llama.cpp's server, built for this processor.")
    add("--draft-gguf", type=Path, help="The draft model's weights.")
    add(
        "--peers", nargs="*", choices=SETTINGS, default=list(SETTINGS), help="llama.cpp's settings. None leaves it out."
    )
    add("--every-peer", action="store_true", help="Keep timing the settings that are behind after the first wave.")
    add("--llama-flags", default="", help="More flags for every setting.")


def check_files(parser: argparse.ArgumentParser, arguments: argparse.Namespace, ggufs: Sequence[Path | None]) -> None:
    needed = [("--llama-server", arguments.llama_server), *(("--gguf", each) for each in ggufs)]
    if any("draft" in SETTINGS[name][0] for name in arguments.peers):
        needed.append(("--draft-gguf", arguments.draft_gguf))
    for flag, path in needed if arguments.peers else ():
        if path is None or not path.is_file():
            parser.error(f"{flag} must name a file, for the peers {', '.join(arguments.peers)}")


def llama_cpp(arguments: argparse.Namespace, gguf: Path, slots: int, size: str = "") -> list[Lane]:
    """In each setting that was asked for. Its plain decoding is always the first."""
    lanes = []
    for name in dict.fromkeys(["plain", *arguments.peers] if arguments.peers else []):
        kind, flags = SETTINGS[name]
        draft = ("--spec-draft-model", str(arguments.draft_gguf), "--spec-draft-sampling", "probabilistic")
        command = (
            *(str(arguments.llama_server.absolute()), "--model", str(gguf), "--offline"),
            *("--threads", str(machine.cores()), "--parallel", str(slots), "--kv-unified", "--ctx-size", "3072"),
            *("--no-cache-prompt", "--cache-ram", "0"),  # what a fresh salt does for forerun
            *("--spec-type", kind, *flags, *(draft if "draft" in kind else ())),
            *shlex.split(arguments.llama_flags),
        )
        label = f"llama.cpp {size}".strip()
        lanes.append(Lane(f"{label}, {name}", Setting(f"llama{size}-{name}-{slots}", command, settle_seconds=0)))
    return lanes


def vllm(python: Path, model: str, flags: str) -> Lane:
    command = (
        *(str(python.absolute()), "-m", "vllm.entrypoints.openai.api_server", "--model", model),
        *("--dtype", "bfloat16", "--max-model-len", "2048", "--max-num-seqs", str(STREAMS), *shlex.split(flags)),
    )
    return Lane("vLLM", Setting("vllm", command))
