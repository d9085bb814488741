"""A hybrid's recurrent state beside drafts, chunks, choices and the prefix cache."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from engine.config import SpeculativeConfig
from engine.local import LocalEngine
from engine.model.decoder import Decoder
from engine.model.inputs import KEPT_ROWS, PASS_ROWS
from engine.resolve import resolve
from engine.worker.startup import start_worker
from forerun_kernels.host import HostPlatform
from test_support.engine import Answer, Rig, Scripted, accepted, drafted
from test_support.families import oracle_logprobs, write_family
from test_support.sameness import check_sameness

BLOCK = 16
LONG = {"max_model_len": 4096, "block_size": BLOCK, "blocks": 1024, "token_budget": 2048}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    write = partial(write_family, name="qwen3.5", max_position_embeddings=4096)
    return Rig(tmp_path_factory.mktemp("hybrid"), dtype="float32", write=write)


def words(count, seed=0):
    return random.Random(seed).choices(range(3, 300), k=count)


def run(engine, request):
    return engine.run([request])[request.id]


def test_an_answer_through_the_engine_has_the_logprobs_of_transformers(hybrid):
    request = hybrid.request(words(PASS_ROWS + 90), ignore_eos=True)
    answer = Answer.of(run(hybrid.engine(model="self", **LONG), request))
    expected = oracle_logprobs(hybrid.folder, [*request.prompt, *answer.tokens[:-1]])[-len(answer.tokens) :]
    ours = torch.tensor([each.logprob for each in answer.logprobs])
    torch.testing.assert_close(ours, expected[range(len(ours)), answer.tokens], atol=1e-3, rtol=0)


@pytest.mark.parametrize("header", [0, 4], ids=["plain", "with a header that the next turn lacks"])
@pytest.mark.parametrize("length", [96, 97, 99, 111])
def test_a_second_turn_reads_again_only_the_answer_the_message_and_a_block(hybrid, length, header):
    engine, history = hybrid.engine(model="self", method="suffix", **LONG), words(length - header)
    first = run(engine, hybrid.request(history + [7] * header, ignore_eos=True))
    second = hybrid.request([*history, *Answer.of(first).tokens[5:], *words(20, 1)])
    outputs = run(engine, second)
    assert drafted(first)
    assert outputs[0].cached_tokens >= len(history) - BLOCK
    assert Answer.of(outputs) == hybrid.plain(second)


def test_choices_share_one_reading_of_their_prompt(hybrid):
    choices = [hybrid.request(words(300), str(seed), seed=seed, temperature=1.0) for seed in range(4)]
    outputs = hybrid.engine(**LONG).run(choices)
    assert [outputs[choice.id][0].cached_tokens for choice in choices] == [0, 288, 288, 288]
    assert all(Answer.of(outputs[choice.id]) == hybrid.plain(choice) for choice in choices)


def test_prompts_that_part_early_share_from_there_on_and_a_long_one_at_intervals(hybrid):
    engine, stem = hybrid.engine(**LONG), words(3000)
    prompts = stem, stem[:500] + words(99, 1), stem[:500] + words(99, 2), stem[:2100] + words(99, 3)
    requests = [hybrid.request(prompt, max_tokens=3) for prompt in prompts]
    outputs = [run(engine, request) for request in requests]
    assert [each[0].cached_tokens for each in outputs] == [0, 0, 496, 2048]
    assert list(map(Answer.of, outputs)) == [hybrid.plain(request, 4096) for request in requests]


def test_an_answer_resumes_from_its_tokens_as_after_a_failover(hybrid):
    request = hybrid.request(words(50), temperature=1.0, ignore_eos=True)
    whole = hybrid.plain(request)
    rest = Answer.of(run(hybrid.engine(model="self"), replace(request, generated=whole.tokens[:9])))
    assert (rest.tokens, rest.logprobs) == (whole.tokens[9:], whole.logprobs[9:])


def test_more_drafts_than_can_be_kept_beside_a_prompt_of_several_passes(hybrid):
    requests = [hybrid.request(words(9, i), str(i), max_tokens=300, ignore_eos=True) for i in range(3)]
    requests.append(hybrid.request(words(1500), "long"))
    expected = {request.id: hybrid.plain(request, 4096) for request in requests}
    script = Scripted({name: answer.tokens for name, answer in expected.items()}, error_rate=0.002)
    outputs = hybrid.engine([script], ceiling=300, **LONG).run(requests)
    assert {name: Answer.of(each) for name, each in outputs.items()} == expected
    assert KEPT_ROWS / 4 < max(len(output.drafted_by) for each in outputs.values() for output in each) <= KEPT_ROWS


@pytest.mark.parametrize("method", ["ngram", "none"])
def test_a_hybrid_that_drafts_for_itself_is_always_right(hybrid, method):
    """So a draft model's own state is kept as exactly as the target's."""
    engine = hybrid.engine(model="twin", method=method, ceiling=12, **LONG)
    requests = [hybrid.request(words(40 + 600 * i) * 2, str(i), max_tokens=80, ignore_eos=True) for i in range(2)]
    outputs = [output for each in engine.run(requests).values() for output in each]
    rejected = {output.drafted_by[output.accepted] for output in outputs if output.accepted < len(output.drafted_by)}
    assert "model" not in rejected
    assert accepted(outputs) > 100


def test_the_sameness_test_notices_a_state_that_misses_accepted_rows(hybrid, monkeypatch):
    monkeypatch.setattr(Decoder, "replay", lambda *_: None)
    with pytest.raises(AssertionError, match=r"seed \d+, request"):
        list(map(check_sameness, [hybrid] * 20, range(20)))


def test_fewer_requests_run_at_once_where_their_states_do_not_fit(hybrid, monkeypatch, caplog):
    monkeypatch.setattr(HostPlatform, "free_bytes", lambda _: 1 << 20)
    worker = start_worker(
        resolve(replace(hybrid.plan.config, speculative_config=SpeculativeConfig("ngram"))), threads=1
    )
    assert f"At most {worker.capacity.max_sequences} requests run at once, below --max-num-seqs" in caplog.text
    requests = [hybrid.request(words(9, i), str(i), max_tokens=6) for i in range(worker.capacity.max_sequences + 3)]
    outputs = LocalEngine(worker).run(requests)
    assert all(Answer.of(outputs[request.id]) == hybrid.plain(request) for request in requests)
