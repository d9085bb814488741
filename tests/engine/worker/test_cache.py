"""The prefix cache and preemption, with real KV and real drafts."""

import itertools

import pytest

from test_support.engine import Answer, Scripted, accepted, drafted

PROMPT = list(range(3, 43))


def run(engine, request):
    return engine.run([request])[request.id]


def test_a_draft_model_catches_up_on_cached_blocks_that_it_never_filled(rig):
    engine = rig.engine(model="twin")
    run(engine, rig.request(PROMPT, max_draft_tokens=0))
    request = rig.request([*PROMPT, 9], "second", ignore_eos=True)
    outputs = run(engine, request)
    assert outputs[0].cached_tokens == len(PROMPT)
    assert Answer.of(outputs) == rig.plain(request)
    assert accepted(outputs) == drafted(outputs) > 0


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_target_as_its_own_draft_is_always_accepted_as_blocks_are_shared_and_reused(rig, temperature):
    options = {"temperature": temperature, "presence_penalty": 0.5, "strings": ("e",), "max_tokens": 20}
    requests = [rig.request(PROMPT[index % 3 :][: 9 + index], str(index), seed=index, **options) for index in range(24)]
    engine = rig.engine(model="twin", max_model_len=64, blocks=20)
    outputs = [output for each in engine.run(requests).values() for output in each]
    events = engine.scheduler.drain_events()
    assert min(events.preemptions, events.cache_hits) > 0
    assert accepted(outputs) == drafted(outputs) > 0


@pytest.mark.parametrize("model", [None, "small", "self"])
def test_blocks_that_held_rejected_tokens_are_hit_as_often_and_hold_the_right_ones(rig, model):
    first = rig.request(PROMPT, ignore_eos=True)
    answer = rig.plain(first).tokens
    follow_up = rig.request([*PROMPT, *answer, 9], "next")
    hits = []
    for engine in rig.engine(), rig.engine([Scripted({"r": answer, "next": ()}, error_rate=0.6)], model):
        run(engine, first)
        outputs = run(engine, follow_up)
        assert Answer.of(outputs) == rig.plain(follow_up)
        hits.append(outputs[0].cached_tokens)
    assert hits[0] == hits[1] > len(PROMPT)


def test_a_wholly_cached_prompt_recomputes_its_last_block(rig):
    engine = rig.engine(model="self")
    first, second = (run(engine, rig.request(PROMPT, id)) for id in "ab")
    assert Answer.of(first) == Answer.of(second)
    assert second[0].cached_tokens == len(PROMPT) - 4


def test_two_requests_may_race_on_one_prefix(rig):
    requests = [rig.request([*PROMPT, last], str(last)) for last in (5, 6)]
    outputs = rig.engine(model="self", token_budget=30).run(requests)
    assert all(Answer.of(outputs[request.id]) == rig.plain(request) for request in requests)


def test_a_cached_prompt_is_still_scored_in_full(rig):
    engine = rig.engine(model="self", token_budget=7)
    run(engine, rig.request(PROMPT))
    request = rig.request(PROMPT, "echo", score_prompt=True)
    answer = Answer.of(run(engine, request))
    assert answer == rig.plain(request)
    assert len(answer.prompt_logprobs) == len(PROMPT) - 1


def test_salts_share_neither_blocks_nor_remembered_answers(rig):
    engine = rig.engine(method="suffix", speculative={"prompt_lookup_min": 4})
    options = {"temperature": 3.0, "ignore_eos": True}
    first, other, same = (
        run(engine, rig.request(PROMPT, str(index), cache_salt=salt, **options)) for index, salt in enumerate("aba")
    )
    assert (first[0].cached_tokens, drafted(first)) == (other[0].cached_tokens, drafted(other)) == (0, 0)
    assert same[0].cached_tokens > 0
    assert accepted(same) >= 19


def test_a_ceiling_of_300_fits_a_budget_of_64_and_a_cache_of_one_request(rig):
    requests = [rig.request(PROMPT[index:], str(index), max_tokens=200, ignore_eos=True) for index in range(3)]
    expected = {request.id: rig.plain(request, 200) for request in requests}
    proposer = Scripted({id: answer.tokens for id, answer in expected.items()})
    engine = rig.engine([proposer], ceiling=300, token_budget=64, max_model_len=200, blocks=50)
    outputs = engine.run(requests)
    assert {id: Answer.of(each) for id, each in outputs.items()} == expected
    assert 32 < max(len(output.drafted_by) for each in outputs.values() for output in each) < 64
    assert engine.scheduler.load().used_blocks == 0


def test_the_draft_model_rests_past_its_own_context(rig):
    request = rig.request(PROMPT[:10], max_tokens=40, ignore_eos=True)
    outputs = run(rig.engine(model="twin", speculative={"max_model_len": 24}), request)
    assert Answer.of(outputs) == rig.plain(request)
    assert accepted(outputs) > 0
    assert not any(output.drafted_by for output in outputs if output.computed > 25)


@pytest.mark.parametrize("model", ["small", "self"])
def test_an_abort_after_any_step_frees_its_blocks_and_leaves_sound_ones_cached(rig, model):
    """The two requests take turns in a cache of one, so the aborted one is also met waiting and preempted."""
    first, aborted = (rig.request(PROMPT[index:][:14], str(index), ignore_eos=True, max_tokens=12) for index in (0, 1))
    expected = rig.plain(first, 32), rig.plain(aborted, 32)
    for steps in itertools.count():
        engine = rig.engine(model=model, max_model_len=32, blocks=9, token_budget=8)
        engine.scheduler.add([first])
        engine.scheduler.add([aborted])
        outputs = [output for _ in range(steps) for output in engine.step()]
        if engine.scheduler.idle:
            break
        engine.scheduler.abort(aborted.id)
        outputs = [output for output in outputs if output.request_id == first.id] + engine.run([]).get(first.id, [])
        assert engine.scheduler.load().used_blocks == 0
        assert (Answer.of(outputs), Answer.of(run(engine, aborted))) == expected
    assert engine.scheduler.drain_events().preemptions > 0
    assert drafted(outputs) > 0
