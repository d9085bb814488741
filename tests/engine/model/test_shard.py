"""Ranks as threads of one process, against one rank."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch

from engine.model.decoder import PASS_ROWS, Span
from engine.model.shard import Shard
from forerun_kernels.select import load_kernels
from test_support.families import MODELS, oracle_logprobs, write_family
from test_support.formats import FORMATS, family_for, write_format
from test_support.models import write_tiny_model
from test_support.quantized import quantize_checkpoint

TOKENS = [*range(0, 500, 13), 499, 0]
TABLE = range(64)
BATCHES = [[Span(TOKENS[:30], 0, TABLE, 0)], [Span(TOKENS[30:], 30, TABLE, 4)], [Span([7], 41, TABLE, 1)]]
SHAPES = {
    "biases": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 101},
    "uneven heads, tied": {"hidden_size": 120, "num_attention_heads": 15, "num_key_value_heads": 5},
    "one kv head": {"family": "qwen3", "num_attention_heads": 7, "num_key_value_heads": 1},
    "fused, windows": {"family": "phi3", "sliding_window": 9},
}


@dataclass
class ThreadGroup:
    shard: Shard
    barrier: threading.Barrier
    slots: list
    capturable: bool = False

    def add_up(self, partial, total):
        total += sum(self._exchange(partial))

    def gather(self, part, whole):
        torch.cat(self._exchange(part), dim=1, out=whole)

    def _exchange(self, tensor):
        self.slots[self.shard.rank] = tensor.clone()
        self.barrier.wait()
        parts = list(self.slots)
        self.barrier.wait()
        return parts


@pytest.fixture
def load_ranks(load_decoder):
    def load(folder, size, backend="cpu", **settings):
        barrier, slots = threading.Barrier(size, timeout=30), [None] * size
        groups = [ThreadGroup(shard, barrier, slots) for shard in Shard(0, size).peers]
        return [load_decoder(folder, load_kernels(backend, threads=1), group=group, **settings) for group in groups]

    return load


def run(decoders, batches=BATCHES):
    """The logits of all the batches, which must be the same on every rank."""
    with ThreadPoolExecutor(len(decoders)) as pool:
        first, *others = pool.map(lambda each: torch.cat([each.forward(spans).clone() for spans in batches]), decoders)
    assert all(torch.equal(first, other) for other in others)
    return first


def test_every_split_covers_the_model_once_and_keeps_queries_with_their_keys(folder, load_decoder):
    base = load_decoder(folder).spec.mixers[0]
    for kv_heads, group in [(kv_heads, group) for kv_heads in range(1, 9) for group in range(1, 8)]:
        spec = replace(base, heads=kv_heads * group, kv_heads=kv_heads)
        for size in range(1, min(spec.heads, 9) + 1):
            shards = Shard(0, size).peers
            assert [head for shard in shards for head in shard.heads(spec)] == list(range(spec.heads))
            for shard in shards:
                heads, own = shard.heads(spec), shard.kv_heads(spec)
                assert [head // group for head in heads] == [head for head in own for _ in heads[:: len(own)]]
                assert heads


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("count", [9, 101, 2560, 29_568, 151_936])
def test_a_width_is_split_about_evenly_and_a_real_one_between_quantization_groups(size, count):
    parts = [shard.part(count) for shard in Shard(0, size).peers]
    assert [index for part in parts for index in part] == list(range(count))
    assert all(0 < len(part) <= 1.3 * count / size + 1 for part in parts)
    assert count < 10_000 or all(part.start % 128 == 0 for part in parts)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_ranks_agree_with_one_rank_to_rounding(tmp_path, load_ranks, shape, size):
    folder = write_tiny_model(tmp_path, vocab_size=500, tie_word_embeddings="tied" in shape, **SHAPES[shape])
    whole, ranks = load_ranks(folder, 1, taps=(0, 1)), load_ranks(folder, size, taps=(0, 1))
    torch.testing.assert_close(run(ranks), run(whole), atol=1e-4, rtol=0)
    torch.testing.assert_close(ranks[0].tapped, whole[0].tapped, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_and_three_agree_with_one_for_every_family(tmp_path, load_ranks, name):
    folder, batches = write_family(tmp_path, name, vocab_size=500), [[Span(TOKENS, 0, TABLE, 9)]]
    whole = run(load_ranks(folder, 1), batches)
    for size in 2, 3:
        torch.testing.assert_close(run(load_ranks(folder, size), batches), whole, atol=3e-4, rtol=0)


@pytest.mark.parametrize(("backend", "tolerance"), [("reference", 1e-5), ("cpu", 0.05)])
@pytest.mark.parametrize(
    ("family", "method", "act_order", "size"),
    [("qwen2", "gptq", False, 2), ("phi3", "gptq", True, 3), ("qwen3", "awq", False, 4)],
)
def test_quantized_shards_agree_with_one_rank(
    tmp_path, load_ranks, backend, tolerance, family, method, act_order, size
):
    original = write_tiny_model(tmp_path / "model", family, vocab_size=500, intermediate_size=192)
    folder, _ = quantize_checkpoint(original, method, 4, 64, act_order)
    logits, expected = (run(load_ranks(folder, count, backend)) for count in (size, 1))
    assert (logits - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize("name", FORMATS)
def test_two_ranks_agree_with_transformers_in_every_format(tmp_path, load_ranks, name):
    original = write_family(tmp_path / "model", family_for(name), vocab_size=500, intermediate_size=128)
    quantized, dequantized = write_format(original, name)
    expected, batches = oracle_logprobs(dequantized, TOKENS), [[Span(TOKENS, 0, TABLE, len(TOKENS))]]
    exact, fast = (run(load_ranks(quantized, 2, backend), batches).log_softmax(-1) for backend in ("reference", "cpu"))
    torch.testing.assert_close(exact, expected, atol=2e-3, rtol=0)
    assert (fast - expected).abs().median() < 0.05


def test_ranks_give_the_same_bits_however_a_sequence_is_cut(tmp_path, load_ranks):
    folder = write_tiny_model(tmp_path, "qwen3", dtype="bfloat16", vocab_size=500, max_position_embeddings=1024)
    ranks, tokens = load_ranks(folder, 3), (TOKENS * 20)[: PASS_ROWS + 50]
    cuts = [0, 1, 2, 9, 200, PASS_ROWS + 49, len(tokens)]
    chunks = [[Span(tokens[start:end], start, TABLE, end - start)] for start, end in itertools.pairwise(cuts)]
    assert torch.equal(run(ranks, [[Span(tokens, 0, TABLE, len(tokens))]]), run(ranks, chunks))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [2, 4])
def test_each_rank_holds_its_share_of_the_weights(tmp_path, load_ranks, size, tied):
    folder = write_tiny_model(tmp_path, vocab_size=2048, num_key_value_heads=4, tie_word_embeddings=tied)
    whole = load_ranks(folder, 1, "reference")[0].weights.nbytes
    for rank in load_ranks(folder, size, "reference"):
        assert rank.weights.nbytes == pytest.approx(whole / size, rel=0.02)


def test_a_pass_on_ranks_is_one_capture_where_the_platform_records_collectives(load_decoder, tmp_path, monkeypatch):
    kernels, replays = load_kernels("reference"), []
    monkeypatch.setattr(type(kernels.platform), "captures_torch", True)
    monkeypatch.setattr(type(kernels), "capture", lambda _, launch: lambda: replays.append(launch()))
    folder, barrier, slots = write_tiny_model(tmp_path), threading.Barrier(2, timeout=30), [None] * 2
    groups = [ThreadGroup(shard, barrier, slots, capturable=True) for shard in Shard(0, 2).peers]
    run([load_decoder(folder, kernels, group=group) for group in groups], [[Span([5, 6], 0, [0], 1)]])
    assert len(replays) == len(groups)
