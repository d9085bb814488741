"""An MTP head's guesses in a running engine have the logits that transformers' layers give for their context."""

import random
from contextlib import closing
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from engine.config import Config, SpeculativeConfig
from engine.drafting.proposers import head as head_proposer
from engine.drafting.proposers.mtp import assistant
from engine.drafting.proposers.ranking import sample_guesses
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.engine import Answer, accepted, drafted
from test_support.families import HYBRIDS, beside_a_vision_tower, write_family
from test_support.formats import write_format
from test_support.mtp import GemmaHead, HeadRig, load_target, qwen_head, randomized, rewrite, write_with_head
from test_support.ranks import Replica
from test_support.sameness import check_sameness, no_errors_logged

PROMPT = list(range(40, 70))
EAGER = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False, "tree_rows": 9, "quantization": "none"}
HOT = {"temperature": 4.0, "ignore_eos": True, "max_tokens": 10}  # the shared noise makes a random head often right


class Guessed(NamedTuple):
    request: str
    tokens: list
    path: tuple
    logits: torch.Tensor


@pytest.fixture
def guesses(monkeypatch):
    def watch(guess):
        def watched(self, questions):
            answers = guess(self, questions)
            answered = [question for question, answer in zip(questions, answers, strict=True) if answer]
            for (context, path, *_), row in zip(answered, logits, strict=True):
                made.append(Guessed(context.request.id, [*context.tokens], path, row))
            logits.clear()
            return answers

        return watched

    def sample(kernels, rows, how):
        logits.extend(rows.clone())
        return sample_guesses(kernels, rows, how)

    made, logits = [], []
    for module, proposer in (head_proposer, head_proposer.HeadProposer), (assistant, assistant.AssistantProposer):
        monkeypatch.setattr(module, "sample_guesses", sample)
        monkeypatch.setattr(proposer, "guess", watch(proposer.guess))
    with no_errors_logged():
        yield made


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("dense"), "qwen3.5", max_position_embeddings=1024)


def config_of(folder, speculative=None, **settings):
    settings = {"block_size": 4, "num_gpu_blocks_override": 256} | settings
    return Config(str(folder), speculative_config=SpeculativeConfig(**EAGER | (speculative or {})), **settings)


def start(*args, **settings):
    return LocalEngine(start_worker(resolve(config_of(*args, **settings)), 1))


def check(guesses, target, head=None, most=8):
    """Some of the guesses, the last among them. Returns the largest error, as a share of the logits' spread."""
    head, errors = head or qwen_head(target), []
    for _, tokens, path, logits in [*random.Random(0).sample(guesses, min(most, len(guesses))), guesses[-1]]:
        expected, scored = head.logits(target, tokens, path), logits != assistant.ABSENT
        assert scored.sum() >= (expected > expected.min()).sum()
        errors.append(float((logits - expected)[scored].square().mean().sqrt() / expected[scored].std()))
    return max(errors)


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3-next", {}), ("qwen3.5", {"tie_word_embeddings": True}), ("qwen3.5-moe", {"stacked": True})],
)
def test_each_qwen_gives_the_reference_logits_along_a_trees_paths(rig, guesses, tmp_path, name, options):
    target = load_target(write_with_head(tmp_path, name, **options))
    if name == "qwen3.5-moe":
        beside_a_vision_tower(tmp_path, "Qwen3_5MoeForConditionalGeneration", "model.language_model.")
    outputs = start(tmp_path).run([rig.request(PROMPT[id:], str(id), seed=id, **HOT) for id in range(2)])
    assert 0 < accepted(outputs["0"] + outputs["1"]) < sum(each.draft_rows for each in outputs["0"] + outputs["1"])
    assert {len(guess.path) for guess in guesses} == {0, 1, 2}
    places = [(guess.request, len(guess.tokens), len(guess.path)) for guess in guesses]
    assert len(set(places)) < len(places)  # siblings
    assert check(guesses, target, most=16) < 1e-4


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma4", {}),
        ("gemma4-edge", {"use_ordered_embeddings": True, "num_centroids": 17, "centroid_intermediate_top_k": 3}),
        ("gemma4-unified", {}),
    ],
)
def test_each_gemma_assistant_does_too(rig, guesses, monkeypatch, tmp_path, name, keys):
    monkeypatch.setattr(assistant, "_GATHERED_ROWS", 3)  # fewer than a level has
    target = load_target(write_family(tmp_path, name, vocab_size=544))
    head = randomized(GemmaHead(target, **keys))
    head.save(tmp_path / "assistant")
    engine = start(tmp_path, {"method": "auto", "model": str(tmp_path / "assistant")})
    engine.run([rig.request(PROMPT[id:], str(id), seed=id, **HOT) for id in range(2)])
    assert {len(guess.path) for guess in guesses} == {0, 1, 2}
    assert check(guesses, target, head) < 1e-4


@pytest.mark.parametrize("budget", [7, 2048])
def test_prompts_fill_the_head_in_chunks_and_in_several_passes(rig, dense, guesses, budget):
    prompts = PROMPT, [5], [9, *PROMPT * (1 if budget == 7 else 18)]
    requests = [rig.request(prompt, str(id), **HOT | {"max_tokens": 4}) for id, prompt in enumerate(prompts)]
    start(dense, max_num_batched_tokens=budget).run(requests)
    last = {guess.request: guess for guess in guesses}
    assert len(last) == 3
    assert check(list(last.values()), load_target(dense)) < 1e-4


def test_the_prefix_cache_holds_the_heads_kv_even_of_a_request_that_never_drafted(rig, dense, guesses):
    engine = start(dense)
    engine.run([rig.request(PROMPT, max_draft_tokens=0, **HOT)])
    assert engine.run([rig.request(PROMPT, "next", **HOT)])["next"][0].cached_tokens > 0
    assert check(guesses, load_target(dense), most=2) < 1e-4


def test_preempted_requests_draft_as_before(rig, dense, guesses):
    engine = start(dense, max_model_len=32, num_gpu_blocks_override=12, enable_prefix_caching=False)
    engine.run([rig.request(PROMPT[id:][:9], str(id), **HOT | {"max_tokens": 16}) for id in range(3)])
    assert engine.scheduler.drain_events().preemptions
    assert check(guesses[-8:], load_target(dense)) < 1e-4


@pytest.fixture
def first_logits(rig, guesses):
    def first(model, rounding, **settings):
        guesses.clear()
        request = rig.request(PROMPT, logit_bias=((7, 100.0),), max_tokens=3)  # so that every model answers alike
        start(model, {"quantization": rounding}, **settings).run([request])
        return guesses[0].logits

    return first


def distance(logits, expected):
    return float((logits - expected).std() / expected.std())


@pytest.mark.parametrize(("name", "stored_plain"), [("fp8", False), ("gptq", True), ("w4a16-asymmetric", False)])
def test_a_quantized_checkpoint_may_hold_its_head_in_either_form(first_logits, tmp_path, name, stored_plain):
    folder = write_with_head(tmp_path / "model", num_experts_per_tok=6)  # all, so that no rounding changes a route
    own = {key: each for key, each in load_file(folder / "model.safetensors").items() if key.startswith("mtp.")}
    quantized, dequantized = write_format(folder, name)
    for each in (quantized, dequantized) if stored_plain else ():
        rewrite(each, lambda tensors: {k: v for k, v in tensors.items() if not k.startswith("mtp.")} | own)
    expected = first_logits(dequantized, "none")
    as_stored, rounded = (first_logits(quantized, rounding) for rounding in ("none", "int8"))
    assert distance(as_stored, expected) < 0.1
    assert distance(rounded, expected) < 0.1
    assert not stored_plain or not torch.equal(as_stored, rounded)


@pytest.mark.parametrize(
    ("target", "draft", "least", "most"),
    [(None, "int8", 1e-3, 0.04), (None, "auto", 0.04, 0.15), ("int8", "int4", 0.1, 0.5), ("int4", "auto", 1e-3, 0.04)],
)
def test_the_head_and_the_target_may_be_rounded(dense, first_logits, target, draft, least, most):
    """`auto` rounds the output head to 4 bits, unless the target's is as narrow already."""
    rounded, exact = (first_logits(dense, rounding, quantization=target) for rounding in (draft, "none"))
    assert least < distance(rounded, exact) < most


def test_a_quantized_assistant_drafts_for_a_quantized_gemma(rig, guesses, tmp_path):
    folder = write_family(tmp_path / "target", "gemma4")
    randomized(GemmaHead(load_target(folder))).save(tmp_path / "assistant")
    for target, head in zip(*(write_format(each, "fp8") for each in (folder, tmp_path / "assistant")), strict=True):
        request = rig.request(PROMPT, str(target), logit_bias=((7, 100.0),), max_tokens=3)
        start(target, {"model": str(head), "quantization": "auto"}).run([request])
    quantized, dequantized = (guess.logits for guess in guesses if len(guess.tokens) == len(PROMPT) + 1)
    assert distance(quantized, dequantized) < 0.1


def test_a_stripped_model_borrows_its_originals_head(rig, dense, guesses, tmp_path):
    tuned = write_family(tmp_path, "qwen3.5", seed=1)
    start(tuned, {"model": str(dense)}).run([rig.request(PROMPT, **HOT | {"max_tokens": 3})])
    assert check(guesses, load_target(tuned), most=1) < 1e-4


def test_on_two_ranks_the_first_runs_the_whole_head_or_goes_on_without_it(rig, guesses, tmp_path):
    def run(method):
        with closing(Replica(config_of(folder, {"method": method}, tensor_parallel_size=2))) as replica:
            return replica.run(rig.request(PROMPT, **HOT))["r"]

    folder = write_with_head(tmp_path)
    plain, outputs = Answer.of(run("none")), run("mtp")
    assert Answer.of(outputs) == plain
    assert accepted(outputs)
    assert check(guesses, load_target(folder), most=4) < 1e-4
    guesses.clear()
    rewrite(folder, lambda tensors: {name: each for name, each in tensors.items() if name != "mtp.norm.weight"})
    assert Answer.of(run("auto")) == plain
    assert not guesses


@pytest.mark.parametrize(("first", "name"), [(0, HYBRIDS[0]), (50, HYBRIDS[1]), (100, "gemma4-edge")])
def test_no_head_changes_an_answer(tmp_path, first, name):
    rig = HeadRig(tmp_path, name)
    outputs = [output for seed in range(first, first + 4) for output in check_sameness(rig, 7000 + seed)[0]]
    trees = [output for output in outputs if output.draft_rows > len(output.drafted_by)]
    assert any("model" in output.drafted_by[: output.accepted] for output in trees)
    assert accepted(outputs) < drafted(outputs)
