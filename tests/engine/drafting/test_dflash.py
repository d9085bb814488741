"""Every block of a head in a running engine has the logits that transformers' DFlash model gives for its context."""

import gc
import weakref
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from engine.config import Config, SpeculativeConfig
from engine.drafting.proposers.block import Block, block_rows
from engine.drafting.proposers.dflash.head import DFlashHead
from engine.drafting.proposers.dflash.proposer import DFlashProposer
from engine.drafting.proposers.head_tensors import ABSENT
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.scheduling import pacing
from engine.worker.startup import start_worker
from forerun_kernels.sampling import SampleRow, SampleRule, pack_mask
from test_support.dflash import BLOCK, LAYERS, MASK, DFlashRig, StockDFlash, write_tiny_dflash
from test_support.engine import Answer, accepted, drafted
from test_support.families import write_family
from test_support.models import write_tiny_model
from test_support.ranks import Replica
from test_support.sameness import check_sameness, no_errors_logged

PROMPT = list(range(40, 70))
TAPS = (1, 2, 4)
PLAIN = {"speculative_config": SpeculativeConfig("none"), "num_gpu_blocks_override": 64}
MIXED = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 9, "use_sliding_window": True}


class Guessed(NamedTuple):
    request: str
    tokens: list
    logits: torch.Tensor


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return write_tiny_model(folder, num_hidden_layers=5, max_position_embeddings=1024, vocab_size=544)


@pytest.fixture(scope="module")
def stock_target(target):
    return AutoModelForCausalLM.from_pretrained(target)


@pytest.fixture(scope="module")
def head(target, tmp_path_factory):
    return write_tiny_dflash(tmp_path_factory.mktemp("head"), target, taps=TAPS)


@pytest.fixture(scope="module")
def stock(head, stock_target):
    return StockDFlash(head, stock_target, TAPS)


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return DFlashRig(tmp_path_factory.mktemp("rig"))


@pytest.fixture
def blocks(monkeypatch):
    def guess(proposer, questions):
        waiting[:] = [question.context for question in questions]
        return real_guess(proposer, questions)

    def logits(head, anchors):
        result = real_logits(head, anchors)
        for each in result.chunk(len(anchors)):
            context = waiting.pop(0)
            made.append(Guessed(context.request.id, [*context.tokens], each.clone()))
        return result

    made, waiting, real_guess, real_logits = [], [], DFlashProposer.guess, DFlashHead.logits
    monkeypatch.setattr(DFlashProposer, "guess", guess)
    monkeypatch.setattr(DFlashHead, "logits", logits)
    with no_errors_logged():
        yield made


def config(target, head, speculative=None, **settings):
    options = {"method": "dflash", "num_speculative_tokens": 8, "adaptive": False, "quantization": "none"}
    speculation = SpeculativeConfig(model=str(head), **options | (speculative or {}))
    settings = {"block_size": 4, "num_gpu_blocks_override": 256} | settings
    return Config(str(target), speculative_config=speculation, **settings)


def start(*arguments, **settings):
    return LocalEngine(start_worker(resolve(config(*arguments, **settings)), 1))


def check(blocks, stock, tolerance=3e-4):
    assert blocks
    for _, tokens, logits in blocks:
        expected = stock.logits(tokens)[: len(logits)]
        torch.testing.assert_close(logits[:, stock.target_ids], expected, atol=tolerance, rtol=0)
        assert (logits != ABSENT).sum() == expected.numel()


def causal(row, position, anchor):
    return position <= row


def causal_window(row, position, anchor):
    return (position <= row) & (position > row - 9)


def anchors_window(row, position, anchor):
    return position > anchor - 9


@pytest.mark.parametrize(
    ("layout", "options", "meaning"),
    [
        ("original", {}, {}),
        ("original", {"taps": (2, 3), "dflash_config": {"mask_token_id": MASK}}, {}),
        ("original", {"layers": MIXED}, {"sees": (None, causal_window)}),
        ("original", {"layers": MIXED, "is_causal": False}, {"sees": (None, anchors_window)}),
        ("original", {"is_causal": True}, {"sees": (causal, causal)}),
        (
            "original",
            {"input_embedding_scale": 8.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0},
            {"scales": (8.0, 0.5), "cap": 2.0},
        ),
        ("speculators", {"taps": (0, 3), "draft_vocab": 200}, {}),
        ("speculators", {"layers": MIXED | {"model_type": "llama"}}, {"sees": (None, causal_window)}),
        ("speculators", {"layers": MIXED, "sliding_window_non_causal": True}, {"sees": (None, anchors_window)}),
        ("speculators", {"sample_from_anchor": True}, {"first_guess": 0}),
    ],
)
def test_each_published_form_gives_the_stock_logits(
    rig, target, stock_target, blocks, tmp_path, layout, options, meaning
):
    options = {"taps": TAPS} | options
    head = write_tiny_dflash(tmp_path, target, layout, **options)
    start(target, head).run([rig.request(PROMPT, max_tokens=5, ignore_eos=True)])
    assert {len(block.logits) for block in blocks} == {BLOCK - meaning.get("first_guess", 1)}
    check(blocks, StockDFlash(head, stock_target, options["taps"], **meaning))


@pytest.mark.parametrize(
    ("family", "layout"), [("gemma4", "original"), ("gemma4", "speculators"), ("granite", "original")]
)
def test_the_targets_embedding_is_scaled_as_it_was_in_training(rig, blocks, tmp_path, family, layout):
    """The authors call the target's module, and `speculators` copies its table."""
    target = write_family(tmp_path / "target", family)
    head, stock_target = write_tiny_dflash(tmp_path, target, layout), AutoModelForCausalLM.from_pretrained(target)
    module = stock_target.get_input_embeddings()
    scale = (module(torch.tensor(MASK)) / module.weight[MASK])[0].item() if layout == "original" else 1
    start(target, head).run([rig.request(PROMPT, max_tokens=3, ignore_eos=True)])
    check(blocks, StockDFlash(head, stock_target, (1,), scales=(scale, 1)))


@pytest.mark.parametrize("settings", [{"block_size": 1}, {"block_size": 16}, {"kernels": "reference"}])
def test_a_block_is_whole_however_short_the_draft_and_up_to_the_contexts_end(
    rig, target, head, stock, blocks, settings
):
    engine = start(target, head, {"num_speculative_tokens": 1}, max_model_len=36, **settings)
    engine.run([rig.request(PROMPT, max_tokens=6, ignore_eos=True)])
    assert max(len(block.tokens) for block in blocks) + BLOCK > 37
    check(blocks, stock)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-4), ("bfloat16", 0.1)])
def test_attention_of_the_published_size(rig, target, stock_target, blocks, tmp_path, monkeypatch, dtype, tolerance):
    """A block folds into one row of 512 query heads, far more than any target gives the kernel."""
    monkeypatch.setattr("test_support.dflash.BLOCK", 16)
    for key, size in {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}.items():
        monkeypatch.setitem(LAYERS, key, size)
    head = write_tiny_dflash(tmp_path, target, taps=TAPS)
    engine = start(target, head, {"num_speculative_tokens": 15}, dtype=dtype, block_size=16)
    engine.run([rig.request(PROMPT[id:], str(id), max_tokens=3, ignore_eos=True) for id in range(2)])
    assert {len(block.logits) for block in blocks} == {15}
    check(blocks, StockDFlash(head, stock_target, TAPS), tolerance)


def test_a_batch_shares_its_passes(rig, target, head, stock, blocks, monkeypatch):
    sizes, logits = [], DFlashHead.logits
    monkeypatch.setattr(DFlashHead, "logits", lambda head, anchors: sizes.append(len(anchors)) or logits(head, anchors))
    requests = [rig.request(PROMPT[id:][: 2 + id % 5], str(id), max_tokens=3, ignore_eos=True) for id in range(18)]
    start(target, head).run(requests)
    assert sizes == [16, 2]
    check(blocks, stock)


@pytest.mark.parametrize("budget", [7, 2048])
def test_prompts_fill_the_head_in_chunks_and_in_several_passes(rig, target, head, stock, blocks, budget, monkeypatch):
    monkeypatch.setattr(pacing, "EFFICIENT_ROWS", 2048)  # or the first step would be shorter than a pass
    prompts = PROMPT, [9, *PROMPT * (1 if budget == 7 else 18)], [5]
    requests = [rig.request(prompt, str(id), max_tokens=10, ignore_eos=True) for id, prompt in enumerate(prompts)]
    start(target, head, max_num_batched_tokens=budget).run(requests)
    assert len({block.request for block in blocks}) == 3
    check(blocks, stock)


def test_it_goes_on_from_any_branch_of_a_tree(rig, target, stock_target, blocks, tmp_path):
    """Head and target have the same three tokens in play, so the target's is in the tree, and seldom its favourite."""
    head = write_tiny_dflash(tmp_path, target, "speculators", taps=TAPS, draft_vocab=3)
    stock = StockDFlash(head, stock_target, TAPS)
    bias = tuple((token, 100.0) for token in stock.target_ids.tolist())
    request = rig.request(PROMPT, temperature=0.0, logit_bias=bias, max_tokens=24)
    trees = start(target, head, {"tree_rows": 40}).run([request])["r"]
    assert len(blocks) <= len(trees) - 1
    check(blocks, stock)
    chains = start(target, head).run([request])["r"]
    plain = LocalEngine(start_worker(resolve(Config(str(target), **PLAIN)), 1)).run([request])["r"]
    assert Answer.of(trees) == Answer.of(chains) == Answer.of(plain)
    assert len(trees) < 0.7 * len(chains)


def test_the_prefix_cache_serves_the_head_even_from_requests_that_never_draft(rig, target, head, stock, blocks):
    engine = start(target, head)
    first = rig.request(PROMPT, max_tokens=7, ignore_eos=True, max_draft_tokens=0)
    prompts = {"on": [*PROMPT, *Answer.of(engine.run([first])["r"]).tokens], "parting": [*PROMPT[:12], 7, 8]}
    outputs = engine.run([rig.request(prompt, id, max_tokens=3, ignore_eos=True) for id, prompt in prompts.items()])
    assert [outputs[id][0].cached_tokens for id in prompts] == [36, 12]
    check(blocks, stock)


@pytest.mark.parametrize("caching", [False, True])
def test_preempted_requests_draft_as_before(rig, target, head, stock, blocks, caching):
    requests = [rig.request(PROMPT[id:][:9], str(id), max_tokens=14, ignore_eos=True) for id in range(3)]
    limits = {"max_model_len": 32, "num_gpu_blocks_override": 12, "enable_prefix_caching": caching}
    engine = start(target, head, {"num_speculative_tokens": 2}, **limits)
    engine.run(requests)
    assert engine.scheduler.drain_events().preemptions
    check(blocks, stock)


def test_it_rests_past_its_own_context(rig, target, head, stock, blocks):
    start(target, head, {"max_model_len": 34}).run([rig.request(PROMPT, max_tokens=12, ignore_eos=True)])
    assert max(len(block.tokens) for block in blocks) == 33
    check(blocks, stock)


@pytest.mark.parametrize(("draft", "target_bits"), [("int8", None), ("none", "int8")])
def test_rounding_either_side_moves_the_logits_a_little(rig, target, head, stock, blocks, draft, target_bits):
    engine = start(target, head, {"quantization": draft}, quantization=target_bits)
    engine.run([rig.request(PROMPT, max_tokens=3, ignore_eos=True)])
    check(blocks, stock, tolerance=0.5)
    with pytest.raises(AssertionError):
        check(blocks, stock)


def test_beside_a_target_on_two_ranks_it_has_the_whole_embedding_and_output_head(rig, target, head, stock, blocks):
    replica = Replica(config(target, head, tensor_parallel_size=2))
    try:
        replica.run(rig.request(PROMPT, max_tokens=4, ignore_eos=True))
    finally:
        replica.close()
    check(blocks, stock)


def test_every_position_is_guessed_with_the_targets_noise(rig, target, head):
    bias = tuple((token, 100.0) for token in range(20, 120))
    request = rig.request(PROMPT, temperature=50.0, top_k=100, logit_bias=bias, max_tokens=60)
    outputs = start(target, head).run([request])["r"]
    assert accepted(outputs) > 0.6 * drafted(outputs) > 0  # where other noise would be right once in a hundred
    assert max(output.accepted for output in outputs) == BLOCK - 1


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_node_gets_what_the_sampler_would_choose_under_its_own_mask(rig, temperature):
    logits = torch.full((3, 64), -30.0)
    logits[:, 10:18] = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
    rule, rng, labels = SampleRule(64, seed=3, temperature=temperature), np.random.default_rng(0), {}
    block = Block(rig.kernels.sample(logits, block_rows(SampleRow(rule, 20), 3)))
    for path in [(11,), (12, 13)] * 20:
        allowed = rng.random(64) < 0.6
        row = SampleRow(rule, 20 + len(path), mask=pack_mask(allowed) if rng.random() < 0.8 else None)
        guesses = block.guesses(path, row)
        assert guesses[0].token == rig.kernels.sample(logits[len(path)][None], [row])[0].token
        assert row.mask is None or all(allowed[guess.token] for guess in guesses)
        labels.setdefault(len(path), set()).update(guess.confidence for guess in guesses)
    assert labels[1].isdisjoint(labels[2])
    assert block.guesses((11, 12, 13), SampleRow(rule, 23)) == ()


@pytest.mark.parametrize("hybrid", [False, True])
def test_it_never_changes_an_answer(headed, tmp_path, hybrid):
    rig = DFlashRig(tmp_path, write=partial(write_family, name="qwen3.5")) if hybrid else headed
    runs = [check_sameness(rig, seed) for seed in range(7003, 7009 if hybrid else 7012)]
    outputs = [output for each, _ in runs for output in each]
    trees = [output for output in outputs if output.draft_rows > len(output.drafted_by)]
    assert any("model" in output.drafted_by[: output.accepted] for output in trees)
    assert any(events.cache_hits for _, events in runs)
    assert hybrid or any(events.preemptions for _, events in runs)


@pytest.mark.parametrize("method", ["fill", "logits"])
def test_a_head_that_fails_costs_only_the_drafts(headed, monkeypatch, caplog, method):
    monkeypatch.setattr(DFlashHead, method, lambda *_: 1 / 0)
    request = headed.request(PROMPT, max_tokens=4)
    outputs = headed.engine(model="dflash").run([request])["r"]
    assert (Answer.of(outputs), drafted(outputs)) == (headed.plain(request), 0)
    assert "ZeroDivisionError" in caplog.text


def test_a_head_whose_logits_are_not_finite_costs_only_the_drafts(rig, target, blocks, tmp_path):
    path = write_tiny_dflash(tmp_path, target, taps=TAPS) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file(tensors | {"hidden_norm.weight": tensors["hidden_norm.weight"] * torch.nan}, path)
    options = {"temperature": 1.0, "max_tokens": 5, "ignore_eos": True}
    engine = start(target, tmp_path, {"tree_rows": 8})
    outputs = engine.run([rig.request(PROMPT, **options), rig.request(PROMPT, "plain", max_draft_tokens=0, **options)])
    assert blocks[0].logits.isnan().all()
    assert (Answer.of(outputs["r"]), drafted(outputs["r"])) == (Answer.of(outputs["plain"]), 0)


def test_nothing_is_kept_of_a_request_that_has_ended(headed, monkeypatch):
    def watched(proposer, questions):
        seen.extend(weakref.ref(question.context) for question in questions)
        return guess(proposer, questions)

    seen, guess, engine = [], DFlashProposer.guess, headed.engine(model="dflash")
    monkeypatch.setattr(DFlashProposer, "guess", watched)
    engine.run([headed.request(PROMPT, ignore_eos=True)])
    gc.collect()
    assert {reference() for reference in seen} == {None}
