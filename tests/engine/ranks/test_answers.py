"""On any number of ranks, nothing around a request changes its answer."""

import contextlib
import logging
from functools import partial

import pytest
import torch

from benchmarks.deployments.checkpoints import write_copier
from engine.config import Config, SpeculativeConfig
from engine.grammar.spec import from_json_schema
from forerun_kernels.host import HostPlatform
from test_support.engine import Answer, accepted, drafted
from test_support.families import oracle_logprobs, write_family
from test_support.models import with_outliers, write_tiny_model
from test_support.quantized import quantize_checkpoint
from test_support.ranks import Replica
from test_support.sameness import MAX_MODEL_LEN, check_sameness

EAGER = {"adaptive": False, "num_speculative_tokens": 4}


@pytest.mark.parametrize(
    ("ranks", "link", "seeds"),
    [(2, "shared memory", 20), (3, "shared memory", 15), (4, "shared memory", 15), (3, "gloo", 3)],
)
def test_sameness_holds(ranked, caplog, ranks, link, seeds):
    rig = ranked(ranks, apart=link == "gloo")
    with caplog.at_level(logging.INFO, "forerun"):
        outputs = [output for seed in range(seeds) for output in check_sameness(rig, 100 * ranks + seed)[0]]
    assert f"{ranks} ranks, joined by {link}" in caplog.text
    assert 0 < accepted(outputs) < drafted(outputs)


@pytest.mark.parametrize(("name", "seeds"), [("qwen3-next", 12), ("gemma4-moe", 3)])
def test_sameness_holds_on_two_ranks_for_recurrent_layers_and_experts(ranked, name, seeds):
    rig = ranked(2, write=partial(write_family, name=name))
    outputs = [output for seed in range(seeds) for output in check_sameness(rig, 700 + seed)[0]]
    assert 0 < accepted(outputs) < drafted(outputs)


@pytest.mark.parametrize(
    ("quantization", "ranks", "apart", "tolerance"),
    [("int8", 2, False, 0.1), ("int4", 2, False, 0.6), ("int4", 3, True, 0.6)],
)
def test_ranks_round_their_shards_and_sameness_holds(ranked, quantization, ranks, apart, tolerance):
    def write(folder, **keys):
        return with_outliers(write_tiny_model(folder, **keys))

    rig = ranked(ranks, apart, write=write, quantization=quantization)
    outputs = [output for seed in (802, 803) for output in check_sameness(rig, seed)[0]]
    assert drafted(outputs) > 0
    prompt = list(range(3, 90))
    together = rig.plain(rig.request(prompt, score_prompt=True, max_tokens=1), MAX_MODEL_LEN).prompt_logprobs
    exact = oracle_logprobs(rig.folder, prompt)[range(len(prompt) - 1), prompt[1:]]
    assert tolerance / 30 < (torch.tensor([each.logprob for each in together]) - exact).abs().mean() < tolerance


@pytest.mark.parametrize(("ranks", "apart"), [(2, True), (3, False), (4, False)])
def test_the_ranks_together_are_the_model(rig, ranked, ranks, apart):
    request = rig.request(list(range(3, 300)), score_prompt=True, max_tokens=1)
    alone, together = rig.plain(request), ranked(ranks, apart).plain(request)
    expected = [each.logprob for each in alone.prompt_logprobs]
    assert [each.logprob for each in together.prompt_logprobs] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("speculative", "said"),
    [
        ({"method": "draft_model", "model": "draft", "draft_tensor_parallel_size": 1}, "on rank 0"),
        ({"method": "draft_model", "model": "draft"}, "on every rank"),
        ({"method": "draft_model", "model": "draft", "draft_vocab_size": 300}, "on every rank"),
        ({"method": "self"}, "the self draft"),
        ({"method": "eagle3", "model": "head"}, "the EAGLE-3 head"),
    ],
)
def test_each_kind_of_model_drafts_beside_a_target_on_two_ranks(ranked, caplog, speculative, said):
    """The target's embedding is padded to one size and the draft's to another, and no padding is ever sampled."""
    rig = ranked(2)
    folders = {"draft": rig.plan.draft.model.source, "head": str(rig.head), None: None}
    with caplog.at_level(logging.INFO, "forerun"):
        replica = rig.replica(speculative | EAGER | {"model": folders[speculative.get("model")]})
    requests = [rig.request(id=str(seed), temperature=5.0, seed=seed, ignore_eos=True) for seed in range(3)]
    outputs = replica.run(*requests)
    assert said in caplog.text
    for request in requests:
        answer = Answer.of(outputs[request.id])
        assert answer == rig.plain(request)
        assert max(answer.tokens) < len(rig.vocabulary.token_bytes)
        assert any("model" in output.drafted_by for output in outputs[request.id])


def test_a_quantized_draft_on_every_rank_follows_a_schema(ranked, tmp_path):
    rig = ranked(2)
    draft, _ = quantize_checkpoint(write_tiny_model(tmp_path / "draft", dtype="float16"), "gptq", 4, 32, True)
    schema = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}}, "required": ["name"]}
    request = rig.request(spec=from_json_schema(schema, "schema"), temperature=1.0)
    outputs = rig.replica({"method": "draft_model", "model": str(draft)} | EAGER).run(request)["r"]
    assert Answer.of(outputs) == rig.plain(request)
    assert any("model" in output.drafted_by for output in outputs)


def test_a_sharded_copy_of_the_target_is_always_right(ranked):
    rig = ranked(3)
    twin = {"method": "draft_model", "model": str(rig.folder), "quantization": "none"}
    outputs = rig.replica(twin | EAGER).run(rig.request(temperature=1.0, ignore_eos=True))["r"]
    assert accepted(outputs) == drafted(outputs) > 0


def test_a_draft_with_a_shorter_context_than_the_prompt_rests(ranked, tmp_path):
    rig = ranked(2)
    short = write_tiny_model(tmp_path / "short", max_position_embeddings=32)
    requests = [rig.request([5, 6, 7] * 20, "long"), rig.request([5, 6, 7] * 8, "crossing", ignore_eos=True)]
    outputs = rig.replica({"method": "draft_model", "model": str(short)} | EAGER).run(*requests)
    assert drafted(outputs["long"]) == 0 < drafted(outputs["crossing"])
    assert [Answer.of(outputs[request.id]) for request in requests] == list(map(rig.plain, requests))


@pytest.mark.parametrize(("method", "said"), [("auto", "as the target is quantized"), ("self", "the target itself")])
def test_a_quantized_target_is_not_rounded_again(rig, tmp_path, caplog, method, said):
    folder, _ = quantize_checkpoint(write_tiny_model(tmp_path / "model", dtype="float16"), "gptq", 4, 32, True)
    config = Config(str(folder), tensor_parallel_size=3, speculative_config=SpeculativeConfig(method, **EAGER))
    with caplog.at_level(logging.INFO, "forerun"), contextlib.closing(Replica(config)) as replica:
        assert replica.answer(rig.request()) == replica.answer(rig.request(max_draft_tokens=0))
    assert said in caplog.text


def test_a_draft_of_300_tokens_is_accepted_whole_on_four_ranks(rig, tmp_path):
    folder, passage = write_copier(tmp_path, 700)
    lookup = SpeculativeConfig("ngram", num_speculative_tokens=300, adaptive=False, prompt_lookup_min=10)
    with contextlib.closing(Replica(Config(str(folder), tensor_parallel_size=4, speculative_config=lookup))) as replica:
        outputs = replica.run(rig.request(passage + passage[:10], max_tokens=690))["r"]
    assert list(Answer.of(outputs).tokens) == passage[10:]
    assert max(output.accepted for output in outputs) == 300


@pytest.mark.parametrize("apart", [False, True], ids=["shared memory", "gloo"])
def test_followers_get_a_chains_tokens_from_rank_0(ranked, monkeypatch, apart):
    monkeypatch.setattr(HostPlatform, "asynchronous", True)
    rig = ranked(2, apart)
    twin = {"method": "draft_model", "model": str(rig.folder), "quantization": "none", "draft_tensor_parallel_size": 2}
    request = rig.request(max_tokens=16, ignore_eos=True)
    outputs = rig.replica(twin | EAGER).run(request)[request.id]
    assert Answer.of(outputs) == rig.plain(request)
    assert accepted(outputs) == drafted(outputs) >= 8
