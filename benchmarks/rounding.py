"""Measures what rounding at load costs in quality, beside llama.cpp's quantized files of the same model.

The texts are the unrounded model's greedy answers. Both sides are scored on the second half of each text, which is all
answer, against the unrounded model's logprobs there. The exit status is 1 if a rounding misses its goal.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks import machine
from deployments.cli.bench.command import at_least
from deployments.cli.bench.workloads import WORKLOADS, read_requests
from engine.checkpoint.spec import ROUNDINGS
from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Span
from engine.model.inputs import StateUse
from engine.model.rounding.target import load_target
from engine.plan import Plan
from engine.protocol import Request, Sampling, Stopping
from engine.resolve import resolve
from engine.worker.startup import start_worker
from forerun_kernels.select import load_kernels
from test_support.engine import Answer

# For each rounding: the peer's type, as its file's name has it, and the most that our divergence may be, over its own.
GOALS = {"int8": ("Q8_0", 1.5), "int4": ("Q4_K_M", 1.1)}
_FLOOR = -16  # llama.cpp leaves out the tokens whose reference logprob is below this
_FEWEST_SCORED = 100  # of which llama.cpp gives statistics


class Score(NamedTuple):
    nbytes: int
    mean: float
    error: float  # the mean's standard error, over tokens
    median: float
    agreeing: float  # the share of positions with the same likeliest token


def _texts(plan: Plan, conversations: Sequence[list[dict[str, str]]], threads: int) -> list[list[int]]:
    """Of exactly the plan's length. One is left out if its prompt fills over half of that, or its answer ends early."""
    tokenizer, length = AutoTokenizer.from_pretrained(plan.config.model), plan.max_model_len
    rendered = (tokenizer.apply_chat_template(c, add_generation_prompt=True, tokenize=False) for c in conversations)
    prompts = [tokenizer.encode(str(text), add_special_tokens=False) for text in rendered]
    requests = [
        Request(str(index), tuple(prompt), Sampling(), Stopping(length - len(prompt)))
        for index, prompt in enumerate(prompts)
        if len(prompt) <= length // 2
    ]
    outputs = LocalEngine(start_worker(plan, threads, grammars=False)).run(requests)
    texts = [[*request.prompt, *Answer.of(outputs[request.id]).tokens] for request in requests]
    return [text for text in texts if len(text) == length]


def _logprobs(plan: Plan, texts: Sequence[list[int]], threads: int) -> tuple[Tensor, int, float]:
    """[scored positions, vocab], the weights' bytes, and the seconds that they took to load."""
    kernels, length, began = load_kernels(plan.config.kernels, threads), plan.max_model_len, time.monotonic()
    weights = load_target(plan, kernels)
    seconds, size = time.monotonic() - began, plan.config.block_size
    cache = KVCache(plan.target, kernels, -(-length // size), size)
    decoder, state = Decoder(plan.target, weights, cache, kernels, length), StateUse(saves=((length - 1, 0),))
    spans = (Span(text[:-1], 0, range(cache.blocks), _scored(length), state) for text in texts)
    return torch.cat([decoder.forward([span]).cpu().log_softmax(-1) for span in spans]), weights.nbytes, seconds


def _scored(length: int) -> int:
    return length - 1 - length // 2


def score(logprobs: Tensor, reference: Tensor, nbytes: int) -> Score:
    divergences = (reference.exp() * (reference - logprobs)).where(reference > _FLOOR, 0).sum(-1)
    agreeing = (logprobs.argmax(-1) == reference.argmax(-1)).float().mean()
    figures = divergences.mean(), divergences.std() / len(divergences) ** 0.5, divergences.median(), agreeing
    return Score(nbytes, *map(float, figures))


def write_reference(path: Path, texts: Sequence[list[int]], reference: Tensor) -> None:
    """As `llama-perplexity --kl-divergence-base` reads it: a row is a step, a floor, and 16-bit steps above that."""
    vocab = reference.shape[1]
    with path.open("wb") as file:
        file.write(b"_logits_" + np.array([len(texts[0]), vocab, len(texts), *np.ravel(texts)], np.int32).tobytes())
        for row in reference.numpy():
            floor = _FLOOR - 1
            step = (row.max() - floor) / 65535
            steps = np.pad(((row - floor) / step).clip(0, 65535).round(), (0, vocab % 2))
            file.write(np.array([step, floor], np.float32).tobytes() + steps.astype(np.uint16).tobytes())


def _peer(program: Path, gguf: Path, reference: Path, length: int, threads: int) -> Score:
    command = program, "-m", gguf, "-c", length, "-b", 4 * length, "-t", threads, "--kl-divergence-base", reference
    result = subprocess.run([*map(str, command), "--kl-divergence"], capture_output=True, text=True, errors="replace")
    pattern = r"Mean +KLD: +(\S+) ± +(\S+).*Median +KLD: +(\S+).*Same top p: +(\S+)"
    if not (found := re.search(pattern, result.stdout, re.DOTALL)):
        sys.exit(f"{program} gave no divergence for {gguf}:\n{result.stderr[-2000:]}")
    mean, error, median, percent = map(float, found.groups())
    return Score(gguf.stat().st_size, mean, error, median, percent / 100)


def _print_row(name: str, figures: Score, loading: str = "") -> None:
    nbytes, mean, error, median, agreeing = figures
    cells = name, f"{nbytes / 1e6:,.0f}", f"{mean:.3g} ± {error:.1g}", f"{median:.2g}", f"{agreeing:.1%}", loading
    print(f"| {' | '.join(cells)} |", flush=True)


def verdicts(ours: dict[str, Score], theirs: dict[str, Score]) -> Iterator[tuple[str, bool]]:
    """For each rounding whose peer was given."""
    for name, own in ours.items():
        kind, most = GOALS[name]
        for peer in (each for file, each in theirs.items() if kind in file.upper()):
            ratio, size = own.mean / peer.mean, own.nbytes / peer.nbytes
            said = f"{name} has {ratio:.2f} times the divergence of {kind} (at most {most}), in {size:.2f} of its bytes"
            yield said, ratio <= most and size <= 1


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="An unquantized model with a chat template.")
    add("--llama-perplexity", type=Path, help="llama.cpp's program of that name.")
    add("--gguf", type=Path, nargs="+", default=[], help="The model as llama.cpp quantized it, named with its type.")
    add("--roundings", nargs="+", choices=ROUNDINGS, default=list(ROUNDINGS), help="Default: all.")
    add("--requests", type=Path, help="Chat requests, one a line. Default: the `chat` workload.")
    add("--texts", type=at_least(1), default=24, help="How many of them to answer. Default: 24.")
    add("--length", type=at_least(4), default=128, help="Tokens of a prompt with its answer. Default: 128.")
    add("--threads", type=at_least(1), default=machine.cores(), help="Default: one for each core.")
    arguments = parser.parse_args(words)
    if bool(arguments.gguf) != bool(arguments.llama_perplexity):
        parser.error("--llama-perplexity and --gguf go together")
    for path in filter(None, [arguments.llama_perplexity, *arguments.gguf, arguments.requests]):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(words)
    length, threads = arguments.length, arguments.threads
    config = Config(arguments.model, max_model_len=length, speculative_config=SpeculativeConfig(method="none"))
    episodes = read_requests(arguments.requests) if arguments.requests else WORKLOADS["chat"]()
    conversations = [each.body["messages"] for each in episodes if "messages" in each.body][: arguments.texts]
    texts = _texts(plan := resolve(config), conversations, threads)
    if (count := len(texts) * _scored(length)) < _FEWEST_SCORED:
        sys.exit(f"Only {len(texts)} texts fit --length {length}, which leaves {count} tokens to score; give more.")
    print(f"{machine.describe()}; {arguments.model}, on {count:,} tokens of {len(texts)} answers\n")
    print("| weights | MB | mean KL | median KL | same likeliest token | seconds to load |\n" + "| --- " * 6 + "|")
    reference, nbytes, seconds = _logprobs(plan, texts, threads)
    _print_row(plan.target.dtype, score(reference, reference, nbytes), f"{seconds:.0f}")
    ours, theirs = {}, {}
    for name in arguments.roundings:
        logprobs, nbytes, seconds = _logprobs(resolve(replace(config, quantization=name)), texts, threads)
        ours[name] = score(logprobs, reference, nbytes)
        _print_row(name, ours[name], f"{seconds:.0f}")
    with tempfile.TemporaryDirectory() as folder:
        write_reference(path := Path(folder) / "reference", texts, reference)
        for gguf in arguments.gguf:
            theirs[gguf.name] = _peer(arguments.llama_perplexity, gguf, path, length, threads)
            _print_row(gguf.name, theirs[gguf.name])
    results = list(verdicts(ours, theirs))
    for said, met in results:
        print(f"\n{said}: {'met' if met else 'MISSED'}.")
    return int(not all(met for _, met in results))


if __name__ == "__main__":
    sys.exit(main())
