import pytest

from engine.protocol import StepResult
from engine.scheduling.chunks import SCORED_ROWS
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.waiting import PATIENCE
from test_support.strict_worker import Pipeline, answer_alone, make_capacity, make_request

LARGE = make_capacity(blocks=600, block_size=16, max_model_len=4000, token_budget=2048)


def test_two_steps_are_in_flight_and_no_more():
    scheduler = Scheduler(make_capacity())
    assert scheduler.plan() is None
    scheduler.add([make_request("a", [0, 1, 0], 10)])
    assert [scheduler.plan().number, scheduler.plan().number, scheduler.plan()] == [0, 1, None]
    with pytest.raises(ValueError, match="not the oldest"):
        scheduler.absorb(StepResult(1, ()))


@pytest.mark.parametrize(("name", "prompt"), [("taken", [0]), ("fine", [0]), ("empty", []), ("long", [0] * 33)])
def test_choices_are_refused_together(name, prompt):
    scheduler = Scheduler(make_capacity())
    scheduler.add([make_request("taken", [0])])
    with pytest.raises(ValueError, match=r"used twice|from 1 to 32"):
        scheduler.add([make_request("fine", [0]), make_request(name, prompt)])
    assert scheduler.load().waiting == 1


def test_a_stream_gets_its_row_in_every_step_beside_a_long_prompt():
    pipeline = Pipeline(make_capacity(token_budget=4), lookahead=0)
    pipeline.run(make_request("stream", [0], 20), make_request("long", [1] * 30))
    assert all(result.outputs[0].request_id == "stream" for result in pipeline.results[:20])
    assert max(result.rows for result in pipeline.results[:20]) == 4


def test_a_prompts_last_chunk_runs_beside_a_draft():
    pipeline = Pipeline(make_capacity(token_budget=8), lookahead=4)
    pipeline.run(make_request("stream", [0], 30), make_request("long", [1] * 17))
    stream, long = next(
        each.outputs for each in pipeline.results if each.outputs[-1].request_id == "long" and each.outputs[-1].tokens
    )
    assert (len(stream.drafted_by), long.computed, len(long.tokens)) == (4, 17, 1)


def test_rows_that_need_logits_are_bounded_in_a_step():
    pipeline = Pipeline(LARGE, seconds=lambda positions: len(positions) / 10_000)
    pipeline.run(*(make_request(name, [0] * 700, 1, score_prompt=True) for name in "abc"))
    assert max(result.rows for result in pipeline.results) == SCORED_ROWS


def test_lower_priorities_go_first_and_then_the_oldest():
    pipeline = Pipeline(make_capacity(max_sequences=1))
    pipeline.run(
        *(make_request(name, [0], priority=priority) for name, priority in zip("abcd", [1, 0, -5, 0], strict=True))
    )
    assert pipeline.arrival_order() == list("cbda")
    waits = pipeline.scheduler.drain_events().queue_seconds
    assert waits[0] == 0 < waits[1] < waits[2] < waits[3]


def test_an_urgent_request_does_not_wait_for_a_long_prompt():
    pipeline = Pipeline(make_capacity(token_budget=4))
    pipeline.scheduler.add([make_request("long", [0] * 30)])
    pipeline.turn()
    pipeline.scheduler.add([make_request("urgent", [1] * 3, priority=-1)])
    pipeline.turn(2)
    assert pipeline.answer("urgent")
    assert not pipeline.answer("long")


def test_a_cached_prefix_goes_first_but_starves_nobody():
    pipeline = Pipeline(make_capacity(max_sequences=1))
    pipeline.run(make_request("seed", [0] * 9))
    pipeline.run(make_request("cold", [1] * 9), *(make_request(f"warm {i}", [0] * 9) for i in range(20)))
    assert pipeline.arrival_order()[1:].index("cold") == PATIENCE


def test_a_cache_that_barely_holds_one_request_finishes_all_and_spares_the_most_urgent():
    pipeline = Pipeline(make_capacity(blocks=16), lookahead=6)
    requests = [make_request(str(i), [i % 2, i // 2], 40, seed=i, priority=-i) for i in range(4)]
    pipeline.run(*requests)
    assert all(pipeline.answer(request.id) == answer_alone(request, 33) for request in requests)
    starts = [start.request_id for step in pipeline.steps for start in step.starts]
    assert starts.count("3") == 1
    assert pipeline.scheduler.drain_events().preemptions == len(starts) - 4 > 0


@pytest.mark.parametrize("turns", range(22))
@pytest.mark.parametrize("sent", [False, True])
def test_an_abort_at_any_stage_frees_blocks_at_once_and_silences_the_request(turns, sent):
    pipeline = Pipeline(make_capacity(blocks=16, token_budget=4), lookahead=1, accuracy=0.3)
    pipeline.scheduler.add([make_request("a", [0] * 7, 25), make_request("b", [1] * 7, 25)])
    pipeline.turn(turns)
    if sent:
        pipeline.send()
    seen = sum(map(len, pipeline.outputs.values()))
    for request_id in ["b", "b", "unknown", "a"]:
        pipeline.scheduler.abort(request_id)
    assert pipeline.scheduler.load() == (0, 0, 0, 16)
    pipeline.run()
    assert sum(map(len, pipeline.outputs.values())) == seen


def test_an_id_can_be_used_again_while_its_aborted_request_is_in_flight():
    pipeline = Pipeline(make_capacity())
    pipeline.scheduler.add([make_request("a", [0, 0], 9)])
    pipeline.send()
    pipeline.scheduler.abort("a")
    again = make_request("a", [1, 1, 1], 9)
    pipeline.run(again)
    assert pipeline.answer("a") == answer_alone(again, 33)
