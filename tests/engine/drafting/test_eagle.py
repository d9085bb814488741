"""Every guess of a head in a running engine has the logits that a plain implementation gives for its context."""

import gc
import random
import weakref
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from engine.config import Config, SpeculativeConfig
from engine.drafting.interface import Question
from engine.drafting.proposers import head as head_proposer
from engine.drafting.proposers.eagle.head import EagleHead
from engine.drafting.proposers.head import HeadProposer
from engine.drafting.proposers.head_tensors import ABSENT
from engine.drafting.proposers.ranking import sample_guesses
from engine.grammar.spec import from_choice
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.scheduling import pacing
from engine.worker.startup import start_worker
from test_support.eagle import TAPS, PlainHead, write_tiny_head
from test_support.engine import Answer, accepted, drafted
from test_support.models import write_tiny_model
from test_support.sameness import no_errors_logged

PROMPT = list(range(40, 70))
USUAL_TAPS = (2, 4, 5)  # of eight layers


class Guessed(NamedTuple):
    request: str
    tokens: list
    draft: tuple
    logits: torch.Tensor


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return write_tiny_model(folder, num_hidden_layers=8, max_position_embeddings=1024, eos_token_id=[2, 0])


@pytest.fixture(scope="module")
def stock(target):
    return AutoModelForCausalLM.from_pretrained(target)


@pytest.fixture(scope="module")
def head(target, tmp_path_factory):
    return write_tiny_head(tmp_path_factory.mktemp("head"), target)


@pytest.fixture
def plain(head, stock):
    return PlainHead(head, stock, USUAL_TAPS)


@pytest.fixture
def guesses(monkeypatch):
    def guess(proposer, questions):
        asked.update((id(question.row), question) for question in questions)
        return real_guess(proposer, questions)

    def recorded(kernels, logits, rows):
        for row, each in zip(rows, logits, strict=True):
            context, path, *_ = asked[id(row)]
            made.append(Guessed(context.request.id, [*context.tokens], path, each.clone()))
        return sample_guesses(kernels, logits, rows)

    made, asked, real_guess = [], {}, HeadProposer.guess
    monkeypatch.setattr(HeadProposer, "guess", guess)
    monkeypatch.setattr(head_proposer, "sample_guesses", recorded)
    with no_errors_logged():
        yield made


def start(target, head, speculative=None, **settings):
    options = {"method": "eagle3", "num_speculative_tokens": 3, "adaptive": False, "quantization": "none"}
    speculation = SpeculativeConfig(model=str(head), **options | (speculative or {}))
    settings = {"block_size": 4, "num_gpu_blocks_override": 256} | settings
    return LocalEngine(start_worker(resolve(Config(str(target), speculative_config=speculation, **settings)), 1))


def check(guesses, plain, stale=None):
    assert guesses
    for _, tokens, draft, logits in guesses:
        torch.testing.assert_close(logits[plain.target_ids], plain.logits(tokens, draft, stale), atol=2e-4, rtol=0)
        assert (logits != ABSENT).sum() == len(plain.target_ids)


@pytest.mark.parametrize(
    ("layout", "options", "taps"),
    [
        ("original", {}, USUAL_TAPS),
        ("original", {"architectures": ["LlamaForCausalLM"], "embedding": True}, USUAL_TAPS),
        ("original", {"eagle_config": {TAPS: [0, 3, 6]}}, (1, 4, 7)),
        ("original", {"eagle_config": {"norm_before_fc": True}}, USUAL_TAPS),
        ("speculators", {"norm_before_residual": True, "embedding": True}, USUAL_TAPS),
        ("speculators", {TAPS: [0, 7], "norm_before_fc": True, "family": "qwen3"}, (0, 7)),
        ("speculators", {"fc_norm": True, "norm_output": True}, USUAL_TAPS),
    ],
)
def test_each_published_form_gives_the_plain_logits(rig, target, stock, guesses, tmp_path, layout, options, taps):
    head = write_tiny_head(tmp_path, target, layout, **options)
    start(target, head).run([rig.request(PROMPT, max_tokens=6, ignore_eos=True)])
    assert {len(guess.draft) for guess in guesses} == {0, 1, 2}
    check(guesses, PlainHead(head, stock, taps))


@pytest.mark.parametrize(
    ("keys", "meaning"),
    [
        ({"layer_types": ["sliding_attention"], "sliding_window": 20, "use_sliding_window": True}, {"window": 20}),
        ({"rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}}, {"turned": 12}),
    ],
)
def test_a_llama_layer_of_speculators_may_slide_or_turn_in_part(rig, target, stock, guesses, tmp_path, keys, meaning):
    head = write_tiny_head(tmp_path, target, "speculators", layer_keys=keys)
    start(target, head).run([rig.request(PROMPT, max_tokens=5, ignore_eos=True)])
    check(guesses, PlainHead(head, stock, USUAL_TAPS, **meaning))


@pytest.mark.parametrize("own_head", [True, False])
def test_the_whole_vocabulary_needs_no_map_nor_an_output_head(rig, target, stock, guesses, tmp_path, own_head):
    head = write_tiny_head(tmp_path, target, draft_vocab=stock.config.vocab_size)
    tensors = {name: each.clone() for name, each in load_file(head / "model.safetensors").items()}
    save_file(
        {name: tensors[name] for name in tensors if own_head or "lm_head" not in name}, head / "model.safetensors"
    )
    start(target, head).run([rig.request(PROMPT, max_tokens=3, ignore_eos=True)])
    check(guesses, PlainHead(head, stock, USUAL_TAPS))


def test_a_pickled_head_gives_the_same_logits(rig, target, head, plain, guesses, tmp_path):
    (tmp_path / "config.json").write_text((head / "config.json").read_text())
    torch.save(load_file(head / "model.safetensors"), tmp_path / "pytorch_model.bin")
    start(target, tmp_path).run([rig.request(PROMPT, max_tokens=3, ignore_eos=True)])
    check(guesses, plain)


def test_nodes_along_random_paths_see_their_ancestors_and_no_other(rig, target, head, plain, guesses, monkeypatch):
    def with_strays(proposer, questions):
        asked = []
        for question in questions:
            paths = {tuple(rng.choices((5, 6, 7), k=rng.randint(1, 4))) for _ in range(0 if question.path else 4)}
            asked += [question, *(Question(question.context, path, question.row._replace()) for path in sorted(paths))]
        answers = dict(zip(map(id, asked), guess(proposer, asked), strict=True))
        return [answers[id(question)] for question in questions]

    rng, guess = random.Random(0), HeadProposer.guess
    monkeypatch.setattr(HeadProposer, "guess", with_strays)
    bias = tuple((token, 100.0) for token in plain.target_ids[50:53].tolist())  # so that drafts are accepted
    requests = [rig.request(PROMPT[id:], str(id), temperature=2.0, logit_bias=bias, max_tokens=9) for id in range(2)]
    outputs = start(target, head, {"tree_rows": 12, "num_speculative_tokens": 4}).run(requests)
    assert sum(len(guess.draft) > 2 and set(guess.draft) <= {5, 6, 7} for guess in guesses) > 5
    assert any(output.accepted > 1 and output.draft_rows > 4 for each in outputs.values() for output in each)
    check(guesses, plain)


def test_it_goes_on_from_any_branch_of_a_tree(rig, target, stock, guesses, tmp_path):
    """Head and target have the same three tokens in play, so the target's is in the tree, and seldom its favourite."""
    head = write_tiny_head(tmp_path, target, draft_vocab=3)
    plain = PlainHead(head, stock, USUAL_TAPS)
    bias = tuple((token, 100.0) for token in plain.target_ids.tolist())
    request = rig.request(PROMPT, temperature=0.0, logit_bias=bias, max_tokens=16)
    trees = start(target, head, {"tree_rows": 12, "num_speculative_tokens": 2}).run([request])["r"]
    check(guesses, plain)
    chains = start(target, head, {"num_speculative_tokens": 2}).run([request])["r"]
    off = Config(str(target), speculative_config=SpeculativeConfig("none"), num_gpu_blocks_override=64)
    expected = LocalEngine(start_worker(resolve(off), 1)).run([request])["r"]
    assert Answer.of(trees) == Answer.of(chains) == Answer.of(expected)
    assert len(trees) < 0.7 * len(chains)


@pytest.mark.parametrize("budget", [7, 2048])
def test_prompts_fill_the_head_in_chunks_and_in_several_passes(rig, target, head, plain, guesses, budget, monkeypatch):
    monkeypatch.setattr(pacing, "EFFICIENT_ROWS", 2048)  # or the first step would be shorter than a pass
    prompts = PROMPT, [9, *PROMPT * (1 if budget == 7 else 20)], [5]
    options = {"max_tokens": 10 if budget == 7 else 4, "ignore_eos": True}  # nothing is drafted while prompts compete
    requests = [rig.request(prompt, str(id), **options) for id, prompt in enumerate(prompts)]
    start(target, head, max_num_batched_tokens=budget).run(requests)
    assert len({guess.request for guess in guesses}) == 3
    check(guesses, plain)


def test_it_goes_on_after_predicted_tokens_and_after_accepted_drafts(rig, target, head, plain, guesses):
    engine = start(target, head, {"num_speculative_tokens": 5})
    words = rig.vocabulary.encode(" the cat world and of to that for with was you return true false null")
    unknown = tuple((token, 30.0) for token in words if token not in plain.target_ids)  # so the prediction is preferred
    options = {"temperature": 5.0, "max_tokens": 24, "logit_bias": unknown}
    answer = Answer.of(engine.run([rig.request(PROMPT, max_draft_tokens=0, **options)])["r"])
    prediction = b"".join(rig.vocabulary.token_bytes[token] for token in answer.tokens[:16]).decode()
    outputs = engine.run([rig.request(PROMPT, "again", prediction=prediction, **options)])["again"]
    assert Answer.of(outputs) == answer
    leap = next(at for at, output in enumerate(outputs) if output.drafted_by[: output.accepted].count("prediction") > 1)
    assert any("model" in output.drafted_by for output in outputs[leap + 1 :])
    check(guesses, plain)


def test_blocks_are_filled_by_requests_that_never_draft_up_to_their_last_step(rig, target, head, plain, guesses):
    engine = start(target, head)
    first = rig.request(PROMPT, max_tokens=7, ignore_eos=True, max_draft_tokens=0)
    prompt = [*PROMPT, *Answer.of(engine.run([first])["r"]).tokens]
    outputs = engine.run([rig.request(prompt, "next", max_tokens=4, ignore_eos=True)])["next"]
    assert outputs[0].cached_tokens == len(prompt) - 1
    check(guesses, plain)


def test_a_request_that_parts_at_a_blocks_end_leaves_the_shared_slot_alone(rig, target, head, plain, guesses):
    engine, options = start(target, head), {"max_tokens": 8, "ignore_eos": True}
    engine.scheduler.add([rig.request(PROMPT, "first", **options)])
    engine.step()
    outputs = engine.run([rig.request([*PROMPT[:12], 7, 8], "parting", **options)])
    assert outputs["parting"][0].cached_tokens == 12
    assert "parting,first" in ",".join(guess.request for guess in guesses)
    check([guess for guess in guesses if guess.request == "first"], plain)
    check([guess for guess in guesses if guess.request == "parting"], plain, stale={12: PROMPT[12]})


@pytest.mark.parametrize("caching", [False, True])
def test_preempted_requests_draft_as_before(rig, target, head, plain, guesses, caching):
    requests = [rig.request(PROMPT[id:][:9], str(id), max_tokens=14, ignore_eos=True) for id in range(3)]
    limits = {"max_model_len": 32, "num_gpu_blocks_override": 12, "enable_prefix_caching": caching}
    engine = start(target, head, {"num_speculative_tokens": 2}, **limits)
    engine.run(requests)
    assert engine.scheduler.drain_events().preemptions
    check(guesses, plain)


def test_guesses_are_target_ids_drawn_with_the_targets_noise(rig, target, head, plain):
    kept = set(plain.target_ids.tolist())
    bias = tuple((token, 100.0) for token in sorted(kept)[20:120])
    request = rig.request(PROMPT, temperature=20.0, top_k=100, logit_bias=bias, max_tokens=40)
    outputs = start(target, head).run([request])["r"]
    assert accepted(outputs) > 0.6 * drafted(outputs) > 0  # where other noise would be right once in a hundred


def test_a_grammar_may_allow_only_tokens_outside_the_draft_vocabulary(rig, target, tmp_path):
    engine = start(target, write_tiny_head(tmp_path, target, draft_vocab=1))
    request = rig.request(PROMPT, spec=from_choice(["ab", "ac"], "choice"), temperature=1.0)
    repeated = rig.request(PROMPT, "plain", from_choice(["ab", "ac"], "choice"), temperature=1.0, max_draft_tokens=0)
    outputs = engine.run([request, repeated])
    assert Answer.of(outputs["r"]) == Answer.of(outputs["plain"])
    assert any("model" in output.drafted_by for output in outputs["r"])


def test_it_rests_past_its_own_context(rig, target, head, plain, guesses):
    start(target, head, {"max_model_len": 36}).run([rig.request(PROMPT, max_tokens=12, ignore_eos=True)])
    assert max(len(guess.tokens) for guess in guesses) == 35
    assert max(len(guess.tokens) - 1 + len(guess.draft) for guess in guesses) == 36  # the first token has no row
    check(guesses, plain)


def test_a_head_that_fails_costs_only_the_drafts(rig, monkeypatch, caplog):
    monkeypatch.setattr(EagleHead, "fill", lambda *_: 1 / 0)
    request = rig.request(PROMPT, max_tokens=4)
    outputs = rig.engine(model="eagle").run([request])["r"]
    assert (Answer.of(outputs), drafted(outputs)) == (rig.plain(request), 0)
    assert "ZeroDivisionError" in caplog.text


def test_nothing_is_kept_of_a_request_that_has_ended(rig, monkeypatch):
    def watched(proposer, questions):
        seen.extend(weakref.ref(question.context) for question in questions)
        return guess(proposer, questions)

    seen, guess, engine = [], HeadProposer.guess, rig.engine(model="eagle")
    monkeypatch.setattr(HeadProposer, "guess", watched)
    engine.run([rig.request(PROMPT, ignore_eos=True)])
    gc.collect()
    assert {reference() for reference in seen} == {None}
