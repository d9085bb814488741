import pytest

from test_support.strict_worker import Pipeline, answer_alone, make_capacity, make_request


def draft_lengths(pipeline, name):
    return [len(output.drafted_by) for output in pipeline.outputs[name]]


@pytest.mark.parametrize("accuracy", [0, 0.8, 1])
def test_a_full_draft_fits_in_every_step_whatever_the_one_before_accepted(accuracy):
    pipeline = Pipeline(
        make_capacity(blocks=200, max_model_len=300, first_lookahead=10), lookahead=10, accuracy=accuracy
    )
    pipeline.scheduler.add([make_request("a", [0, 1, 0], 250)])
    pipeline.turn(15)
    assert draft_lengths(pipeline, "a") == [0] + [10] * 14


def test_lookahead_follows_what_the_request_can_use():
    pipeline = Pipeline(make_capacity(blocks=200, max_model_len=300, first_lookahead=40), lookahead=1, accuracy=0)
    pipeline.scheduler.add([make_request("a", [0, 1, 0], 250)])
    pipeline.turn(6)
    assert pipeline.steps[1].grants[0].limit == 3 + 1 + 40
    assert pipeline.steps[5].grants[0].limit - pipeline.outputs["a"][4].computed <= 3


def test_a_request_with_speculation_off_gets_no_lookahead():
    pipeline = Pipeline(make_capacity(), lookahead=5)
    pipeline.run(make_request("a", [0, 1, 0], 10, max_draft_tokens=0))
    assert [step.grants[0].limit for step in pipeline.steps] == list(range(3, 13))


def test_a_ceiling_of_300_stays_within_a_budget_of_64():
    capacity = make_capacity(blocks=900, max_model_len=400, token_budget=64, first_lookahead=300)
    pipeline = Pipeline(capacity, lookahead=300, accuracy=1)
    requests = [make_request(str(seed), [seed % 2] * (30 + 25 * seed), 200, seed=seed) for seed in range(4)]
    pipeline.run(*requests)
    assert max(result.rows for result in pipeline.results) == 64
    assert max(draft_lengths(pipeline, "0")) > 32
    assert all(pipeline.answer(request.id) == answer_alone(request, 400) for request in requests)


def test_lookahead_is_taken_back_for_an_admission_without_delaying_it():
    pipeline = Pipeline(make_capacity(blocks=16, first_lookahead=300), lookahead=300, accuracy=0)
    pipeline.scheduler.add([make_request("drafting", [0, 0], 30)])
    pipeline.turn(2)
    assert pipeline.scheduler.load().used_blocks == 16
    next_step = len(pipeline.steps)
    pipeline.run(make_request("new", [1] * 10, 2))
    assert [request.id for request in pipeline.steps[next_step].arrivals] == ["new"]
    assert pipeline.scheduler.drain_events().preemptions == 0


def test_lookahead_is_taken_back_before_anyone_is_preempted():
    pipeline = Pipeline(make_capacity(blocks=16, first_lookahead=300), lookahead=300, accuracy=0)
    pipeline.run(make_request("drafting", [0, 0], 27), make_request("plain", [1, 1], 13, max_draft_tokens=0))
    assert max(draft_lengths(pipeline, "drafting")) > 20
    assert pipeline.scheduler.drain_events().preemptions == 0


def test_there_is_lookahead_once_the_prefix_cache_has_filled_up():
    pipeline = Pipeline(make_capacity(blocks=160, first_lookahead=8), lookahead=8, accuracy=1)
    for index in range(20):
        pipeline.run(make_request(str(index), [0, 1, 0], 30, cache_salt=str(index)))
    assert draft_lengths(pipeline, "19") == draft_lengths(pipeline, "0")
