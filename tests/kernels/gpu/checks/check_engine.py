"""A worker on the Triton kernels, started as the server starts it."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import ranks
from engine.config import Config, SpeculativeConfig
from engine.drafting.interface import Guess
from engine.local import LocalEngine
from engine.protocol import Request, Sampling, Stopping
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.families import write_family
from test_support.models import write_tiny_model

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
WIDE = {"hidden_size": 896, "intermediate_size": 2432, "num_attention_heads": 7, "num_key_value_heads": 1}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
ONE_STATE = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
SAMPLINGS = Sampling(temperature=0.0), Sampling(temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=5)


@pytest.fixture(scope="module")
def config(tmp_path_factory, on_gpu):
    shape = WIDE if on_gpu else SMALL
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), dtype="bfloat16", max_position_embeddings=1024, **shape)
    return Config(
        str(folder),
        kernels="triton",
        max_model_len=1024 if on_gpu else 32,
        speculative_config=SpeculativeConfig("none"),
    )


@pytest.fixture(scope="module")
def requests(on_gpu):
    rng = random.Random(0)
    lengths, tokens = ([700, 250, 129, *range(1, 40, 3)], 24) if on_gpu else ([3, 2], 4)
    stopping = Stopping(max_tokens=tokens, ignore_eos=True)
    return [
        Request(str(index), tuple(rng.choices(range(3, 300), k=length)), SAMPLINGS[index % 2], stopping, logprobs=2)
        for index, length in enumerate(lengths)
    ]


@pytest.fixture(scope="module")
def plain(config, requests):
    """The oracle: each request alone, with speculation and graphs off."""
    engine = start(config, enforce_eager=True, num_gpu_blocks_override=128)
    return {request.id: answers(engine.run([request]))[request.id] for request in requests}


def start(config, **settings):
    return LocalEngine(start_worker(resolve(replace(config, **settings)), grammars=False))


def answers(outputs):
    """Each request's tokens, each with its logprobs."""
    assert {each[-1].finish.reason for each in outputs.values()} == {"length"}
    return {
        id: [pair for output in each for pair in zip(output.tokens, output.logprobs, strict=True)]
        for id, each in outputs.items()
    }


def test_the_first_token_has_nearly_the_references_logprob(config, requests, plain):
    request = requests[-1]
    token, logprobs = plain[request.id][0]
    scoring = replace(request, prompt=(*request.prompt, token), stopping=Stopping(max_tokens=1), score_prompt=True)
    outputs = start(config, kernels="reference").run([scoring])[request.id]
    expected = [each for output in outputs for each in output.prompt_logprobs][-1]
    assert logprobs[0] == pytest.approx(expected[0], abs=0.1)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize("method", ["self", "draft_model"])
@pytest.mark.parametrize("tree_rows", [0, 4], ids=["chains", "trees"])
def test_drafts_batches_and_graphs_change_no_bit(config, requests, plain, on_gpu, method, eager, tree_rows):
    if not on_gpu and not eager == (method == "self") == (tree_rows == 0):
        pytest.skip("the interpreter has no graphs, and takes each method once")
    model = config.model if method == "draft_model" else None
    speculation = SpeculativeConfig(method, model, num_speculative_tokens=3, adaptive=False, tree_rows=tree_rows)
    settings = {"block_size": 5, "max_num_batched_tokens": 100, "num_gpu_blocks_override": 210} if eager else {}
    outputs = start(
        config, speculative_config=speculation, enforce_eager=eager, gpu_memory_utilization=0.3, **settings
    ).run(requests)
    assert answers(outputs) == plain
    steps = [output for each in outputs.values() for output in each]
    assert any(step.accepted for step in steps)
    assert any(step.draft_rows > len(step.drafted_by) for step in steps if not step.finish) == (tree_rows > 0)


def test_drafts_change_no_bit_with_an_fp8_cache(config, requests):
    speculation = SpeculativeConfig("self", num_speculative_tokens=2, adaptive=False)
    fp8 = replace(config, kv_cache_dtype="fp8", num_gpu_blocks_override=256)
    assert answers(start(fp8, speculative_config=speculation).run(requests)) == answers(start(fp8).run(requests))


def test_on_two_ranks_drafts_and_graphs_change_no_bit(config, requests, on_gpu):
    if on_gpu and torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    speculation = SpeculativeConfig("draft_model", config.model, num_speculative_tokens=2, adaptive=False)
    both = replace(config, tensor_parallel_size=2, num_gpu_blocks_override=256, speculative_config=speculation)
    with ranks.started(resolve(both)) as worker:
        engine = LocalEngine(worker)
        outputs = engine.run(requests)
        alone = [engine.run([replace(request, max_draft_tokens=0, cache_salt="other")]) for request in requests]
    assert answers(outputs) == {id: tokens for each in alone for id, tokens in answers(each).items()}
    assert any(step.accepted for each in outputs.values() for step in each)


def test_an_mtp_head_changes_no_bit(tmp_path, requests, on_gpu):
    shape = {} if on_gpu else SMALL | HYBRID | ONE_STATE
    folder = write_family(tmp_path, "qwen3.5", max_position_embeddings=1024, mtp_num_hidden_layers=1, **shape)
    speculation = SpeculativeConfig("mtp", num_speculative_tokens=2, adaptive=False)
    headed = Config(str(folder), load_format="dummy", dtype="bfloat16", kernels="triton", num_gpu_blocks_override=256)
    batch = requests if on_gpu else requests[1:]
    outputs = start(headed, speculative_config=speculation).run(batch)
    assert answers(outputs) == answers(start(headed, speculative_config=SpeculativeConfig("none")).run(batch))
    assert any(len(step.drafted_by) == 2 for each in outputs.values() for step in each)


class SecondBest:
    """Offers each token of the known answers behind a likelier decoy, so that every accepted node has a detour."""

    def __init__(self, known):
        self._known = known

    def begin(self, context):
        return SimpleNamespace(guess=lambda: self._guess(context))

    def end(self, context):
        pass

    def _guess(self, context):
        done = len(context.tokens) - len(context.request.prompt)
        *path, token = (token for token, _ in self._known[context.request.id][done : done + len(context.draft) + 1])
        if tuple(path) != context.draft:
            return []
        # Each label is new, so that no prior is ever corrected.
        return [Guess(abs(token - 1), object(), 0.7), Guess(token, object(), 0.2)]


def test_a_hybrid_that_accepts_side_branches_changes_no_bit(tmp_path, config, requests, on_gpu, monkeypatch):
    """The last token comes from a plain step, on the KV that was moved and the state that was replayed."""
    shape = {} if on_gpu else SMALL | HYBRID | ONE_STATE
    folder = write_family(tmp_path, "qwen3.5", dtype="bfloat16", max_position_embeddings=1024, **shape)
    hybrid = replace(config, model=str(folder), num_gpu_blocks_override=256)
    stopping = Stopping(max_tokens=23 if on_gpu else 5, ignore_eos=True)
    batch = [replace(request, stopping=stopping) for request in (requests if on_gpu else requests[1:])]
    oracle = start(hybrid, enforce_eager=True)
    expected = {request.id: answers(oracle.run([request]))[request.id] for request in batch}

    monkeypatch.setattr("engine.worker.startup.free_proposers", lambda *_: [("lookup", SecondBest(expected))])
    speculation = SpeculativeConfig("ngram", num_speculative_tokens=2, adaptive=False, tree_rows=4)
    outputs = start(hybrid, speculative_config=speculation).run(batch)
    assert answers(outputs) == expected
    for each in outputs.values():
        assert (4, 2) in [(output.draft_rows, output.accepted) for output in each]
