"""Times the traffic on which speculation has nothing to gain, against a server with speculation off."""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import contest
from benchmarks.rows import STREAMS, THROUGHPUT, Goal, Lane, Prompts, Row
from benchmarks.servers import Setting, forerun
from deployments.cli.bench.command import at_least
from deployments.cli.bench.workloads import Episode

ROWS = ("context", "repeated", "streams", "batch", "wrong-draft", "control")
SINGLE_STREAMS = ("chat", "edit", "json", "summary")  # for a model on which any workload may be a worst case
GOAL = 0.99
LONG_ANSWER = 256
TOKEN_IDS = range(100, 20_000)  # ordinary tokens in any real vocabulary
REPEAT_BIAS = 12  # the repeated token wins most draws, but never for long


def add_arguments(parser: argparse.ArgumentParser) -> None:
    contest.add_arguments(parser, (*ROWS, *SINGLE_STREAMS))
    parser.set_defaults(rows=ROWS)
    parser.add_argument("--context", type=at_least(1), default=50_000, help="Tokens in a long prompt.")
    parser.add_argument("--batch", type=at_least(1), default=64, help="Streams in a full batch.")


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_arguments(parser)
    contest.add_out(parser, "build/worst-cases")
    return parser.parse_args(words)


def write_random_draft(like: str, folder: Path) -> None:
    """A checkpoint with the shape, the cost and the tokenizer of `like`, and none of its knowledge."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(like), dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(like).save_pretrained(folder)


def _speculation(**settings: object) -> tuple[str, str]:
    return "--speculative-config", json.dumps(settings)


def _small_model(context: int) -> tuple[str, ...]:
    """One layer with one head, so that attention over the whole context takes seconds."""
    shape = {
        "num_hidden_layers": 1,
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": context + LONG_ANSWER,
    }
    return "--load-format", "dummy", "--hf-overrides", json.dumps(shape)


def _continue(prompt: list[int], seed: int, **fields: object) -> list[Episode]:
    """Sampled, because random weights decoded greedily fall into a loop that lookup would gain from."""
    sampling = {"temperature": 1, "seed": seed, "ignore_eos": True}
    return [Episode({"prompt": prompt, "max_tokens": LONG_ANSWER, **sampling, **fields})]


def _row(title: str, waves: Sequence[Sequence[Episode]], on: Setting, off: Setting) -> Row:
    goal = Goal(Lane("speculation on", on), [Lane("speculation off", off)], GOAL, exact=True)
    return Row(title, waves, THROUGHPUT, [goal])


def make_rows(arguments: argparse.Namespace, random_draft: Path) -> list[Row]:
    """`random_draft` is an empty folder, for the checkpoint of the draft model that is always wrong."""
    if "wrong-draft" in arguments.rows:
        write_random_draft(arguments.draft_model, random_draft)
    context, seeds = arguments.context, range(arguments.waves)
    small = (arguments.draft_model, *_small_model(context))
    lookup = _speculation(method="ngram", prompt_lookup_min=10, prompt_lookup_max=50, num_speculative_tokens=300)
    small_on = forerun("small-lookup", *small, *lookup)
    small_off = forerun("small-off", *small, *_speculation(method="none"))
    target = (arguments.model, "--max-num-seqs", str(arguments.batch))
    off = forerun("off", *target, *_speculation(method="none"))
    auto, also_off = forerun("auto", *target), replace(off, name="also-off")
    wrong = forerun("wrong-draft", *target, *_speculation(method="draft_model", model=str(random_draft)))

    varied = [_continue(random.Random(seed).choices(TOKEN_IDS, k=context), seed) for seed in seeds]
    repeated = [
        _continue([TOKEN_IDS[seed]] * context, seed, logit_bias={str(TOKEN_IDS[seed]): REPEAT_BIAS}) for seed in seeds
    ]
    prompts = Prompts(arguments.waves, arguments.first_prompt)
    single = prompts.of("chat", max_tokens=arguments.max_tokens)
    streams, batches = (
        prompts.of("chat", size, max_tokens=arguments.max_tokens // 3) for size in (STREAMS, arguments.batch)
    )
    rows = {
        "context": _row(f"{context:,} tokens of context", varied, small_on, small_off),
        "repeated": _row(f"one token, {context:,} times", repeated, small_on, small_off),
        "streams": _row(f"{STREAMS} streams", streams, auto, off),
        "batch": _row(f"a full batch of {arguments.batch}", batches, auto, off),
        "wrong-draft": _row("a draft model that is always wrong", single, wrong, off),
        "control": _row(f"the control: {STREAMS} streams, with speculation off in both", streams, also_off, off),
    }
    for name in SINGLE_STREAMS:
        rows[name] = _row(f"one stream of {name}", prompts.of(name, max_tokens=arguments.max_tokens), auto, off)
    return [row for name, row in rows.items() if name in arguments.rows]


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        return contest.run(f"Worst cases for {arguments.model}", make_rows(arguments, Path(folder)), arguments.out)


if __name__ == "__main__":
    sys.exit(main())
