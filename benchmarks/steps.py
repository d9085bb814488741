"""Times the parts of a step in one process: target passes by rows, a draft token, the sampler and lookup."""

import argparse
import random
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import machine
from engine.checkpoint.layers import Attention
from engine.config import Config, SpeculativeConfig
from engine.drafting.interface import RANKED_TOKENS, LoadedDraft, Question
from engine.drafting.proposers import model, self_draft
from engine.drafting.proposers.lookup import LookupProposer
from engine.model.cache import KVCache, block_bytes
from engine.model.decoder import Decoder, Span
from engine.model.rounding.target import load_target
from engine.model.weights import Weights, load_weights
from engine.plan import Plan
from engine.protocol import Request, Sampling, Stopping
from engine.ranks.rank import Rank
from engine.resolve import resolve
from engine.vocabulary import Vocabulary
from engine.worker.generation import Generation, Language
from forerun_kernels.cpu import CpuKernels
from forerun_kernels.protocol import Rows
from forerun_kernels.sampling import SampleRow, SampleRule

CONTEXT = 200
LONG_CONTEXT = 8_000
BLOCK_SIZE = 16
ROWS = (1, 4, 8, 16, 32, 64)
PARTS = ("passes", "long_context", "draft_tokens", "sampler", "lookup")
TURNS = 15
LARGE_VOCAB = 152_064
CHUNK = 500  # tokens
REMEMBERED_ANSWERS = 255  # of a chunk each, which all but fills both pages of a salt


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    return median(timeit.repeat(action, number=1, repeat=repeats))


class Steps:
    def __init__(self, plan: Plan, kernels: CpuKernels) -> None:
        self._plan, self._kernels = plan, kernels
        vocabulary = Vocabulary.from_tokenizer(plan.tokenizer)
        self._language = Language(vocabulary, len(vocabulary.token_bytes), frozenset(), 1 << 20)
        sources = sorted(Path(__file__).parents[1].glob("engine/**/*.py"))
        self._text = vocabulary.encode("".join(source.read_text() for source in sources))
        self._weights = load_target(plan, kernels)
        self._cache = KVCache(plan.target, kernels, 2 * CONTEXT // BLOCK_SIZE, BLOCK_SIZE)
        self._blocks = torch.arange(self._cache.blocks, dtype=torch.int32).numpy()
        self._target = Decoder(plan.target, self._weights, self._cache, kernels, 2 * CONTEXT)
        self._target.forward([Span(self._text[:CONTEXT], 0, self._blocks, 0)])

    def passes(self) -> Iterator[tuple[str, str]]:
        spans = {rows: Span(self._text[CONTEXT : CONTEXT + rows], CONTEXT, self._blocks, rows) for rows in ROWS}
        passes = {rows: partial(self._target.forward, [span]) for rows, span in spans.items()}
        yield "a pass of 1 row", self._against_streaming(passes[1], 1, self._weights.nbytes)
        for rows in ROWS[1:]:
            ratio = median(seconds(passes[rows]) / seconds(passes[1]) for _ in range(TURNS))
            yield f"a pass of {rows} rows", f"{ratio:.2f}× one row"

    def long_context(self) -> Iterator[tuple[str, str]]:
        """The keys and values are random, since reading so long a prompt takes minutes."""
        spec, kernels, blocks = self._plan.target, self._kernels, LONG_CONTEXT // BLOCK_SIZE + 1
        cache, table = KVCache(spec, kernels, blocks, BLOCK_SIZE), torch.arange(blocks, dtype=torch.int32)
        positions = torch.arange(LONG_CONTEXT, dtype=torch.int32)
        for mixer, layer in zip(spec.mixers, cache.layers, strict=True):
            if isinstance(mixer, Attention):
                noise = torch.randn(LONG_CONTEXT, mixer.kv_heads * mixer.head_dim)
                kernels.store(noise, noise, layer, Rows(positions, torch.zeros_like(positions), table[None]))
        size = self._weights.nbytes + block_bytes(spec, LONG_CONTEXT)
        target = Decoder(spec, self._weights, cache, kernels, blocks * BLOCK_SIZE)
        step = partial(target.forward, [Span(self._text[:1], LONG_CONTEXT, table.numpy(), 1)])
        yield f"a pass of 1 row at {LONG_CONTEXT:,} tokens", self._against_streaming(step, 1, size)

    def draft_tokens(self) -> Iterator[tuple[str, str]]:
        plan = self._plan
        assert plan.draft
        assert plan.draft.model
        small = load_weights(plan.draft.model, plan.config, self._kernels, bits=8)
        yield "a token of the draft model, int8", self._draft_token(model.with_weights(plan, plan.draft, small), small)
        if plan.target_bits is None:
            rounded = self._weights.quantized(self._kernels, 4)
            yield "a token of the self draft, int4", self._draft_token(self_draft.with_weights(plan, rounded), rounded)

    def sampler(self) -> Iterator[tuple[str, str]]:
        logits = 3 * torch.randn(1, LARGE_VOCAB, generator=torch.Generator().manual_seed(0))
        rows = {
            "greedy": SampleRow(SampleRule(LARGE_VOCAB), 0),
            "greedy, with the likeliest for recycling": SampleRow(SampleRule(LARGE_VOCAB), 0, logprobs=RANKED_TOKENS),
            "top-p 0.9": SampleRow(SampleRule(LARGE_VOCAB, temperature=0.8, top_p=0.9), 0),
        }
        for name, row in rows.items():
            time = seconds(partial(self._kernels.sample, logits, [row]), 50)
            yield f"sampling from {LARGE_VOCAB:,} logits, {name}", f"{time * 1e6:.0f} µs"

    def lookup(self) -> Iterator[tuple[str, str]]:
        for shortest, longest in (1, 32), (10, 50):
            for length in 5_000, 50_000:
                name = f"lookup {shortest} to {longest}, {length:,} tokens of source code"
                yield name, self._lookup(LookupProposer(shortest, longest, remember_answers=False), length)
        remembering = LookupProposer(1, 32, remember_answers=True)
        for seed in range(1, REMEMBERED_ANSWERS + 1):
            answer = self._generation([0])
            answer.tokens += self._shuffled_text(CHUNK, seed)
            remembering.end(answer)
        yield "lookup 1 to 32, 50,000 tokens and a full memory of answers", self._lookup(remembering, 50_000)

    def _generation(self, prompt: list[int]) -> Generation:
        return Generation(Request("", tuple(prompt), Sampling(), Stopping(1 << 10)), self._language, None)

    def _against_streaming(self, action: Callable[[], object], repeats: int, size: int) -> str:
        """Each turn has its own reading of the bandwidth, which on a shared machine changes by the second."""
        turns = [(seconds(action, repeats), machine.read_bandwidth()) for _ in range(TURNS)]
        time, bandwidth = map(median, zip(*turns, strict=True))
        ratio = median(time * bandwidth / size for time, bandwidth in turns)
        streaming = f"the time to stream its {size / 1e6:,.0f} MB at {bandwidth / 1e9:.0f} GB/s"
        return f"{time * 1e3:.1f} ms, {ratio:.2f}× {streaming}"

    def _draft_token(self, loaded: LoadedDraft, weights: Weights) -> str:
        """Through the proposer, so with Python and the sampler."""
        assert loaded.start
        proposer = loaded.start(Rank(self._kernels), self._target)
        generation = self._generation(self._text[: CONTEXT + 1])
        generation.blocks, generation.computed = self._blocks, CONTEXT

        def draft() -> None:
            (guesses,) = proposer.guess([Question(generation, generation.draft, generation.sample_row())])
            generation.seek((*generation.draft, guesses[0].token))

        return self._against_streaming(draft, 3, weights.nbytes)

    def _shuffled_text(self, length: int, seed: int) -> list[int]:
        chunks = [self._text[start : start + CHUNK] for start in range(0, len(self._text) - CHUNK, CHUNK)]
        return [token for chunk in random.Random(seed).choices(chunks, k=length // CHUNK) for token in chunk]

    def _lookup(self, proposer: LookupProposer, length: int) -> str:
        """A step commits one token, searches, and drafts up to four."""
        text = self._shuffled_text(length + CHUNK, 0)
        generation, upcoming = self._generation(text[:length]), iter(text[length:])
        tracemalloc.start()
        guesser = proposer.begin(generation)
        for _ in range(length // 1000):  # a long prompt is indexed over several guesses
            guesser.guess()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()

        def step() -> None:
            generation.seek(())
            generation.commit(next(upcoming))
            while len(generation.draft) < 4 and (guesses := guesser.guess()):
                generation.seek((*generation.draft, guesses[0].token))

        return f"{seconds(step, 400) * 1e6:.0f} µs a step, {size / length:.0f} bytes a token"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="The target.")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Its draft model.")
    parser.add_argument("--quantization", choices=("int8", "int4"), help="Round the target.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="What to time.")
    parser.add_argument("--isa", help="Force an instruction set, such as avx2.")
    arguments = parser.parse_args()
    kernels = CpuKernels(isa=arguments.isa)
    speculation = SpeculativeConfig(model=arguments.draft_model)
    plan = resolve(Config(arguments.model, quantization=arguments.quantization, speculative_config=speculation))
    steps = Steps(plan, kernels)
    print(f"{machine.describe()}; {kernels.description}\n\n| what | measured |\n| --- | --- |")
    for part in arguments.parts:
        for name, figure in getattr(steps, part)():
            print(f"| {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
