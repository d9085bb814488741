"""Prompts beside streams and beside each other, on a worker whose time is a formula."""

import random
from statistics import median

import pytest

from engine.scheduling.blocks import BlockPool
from engine.scheduling.pacing import BRISK_SECONDS, EFFICIENT_ROWS, LONGEST_SECONDS
from test_support.strict_worker import CachelessWorker, Pipeline, make_capacity, make_request

LARGE = make_capacity(
    blocks=4000, block_size=16, max_model_len=20_000, token_budget=2048, max_sequences=64, first_lookahead=0
)


def machine(step=0.01, free_rows=16, attention=1000, noise=0.0):
    """A step streams the weights, or is bound by arithmetic. A context of `attention` tokens doubles a row's."""
    rng = random.Random(0)

    def seconds(positions):
        work = sum(1 + position / attention for position in positions)
        return step * (max(1, work / free_rows) if free_rows > 1 else 1 + work / 8) * rng.uniform(1 - noise, 1 + noise)

    return Pipeline(LARGE, CachelessWorker, lookahead=0, seconds=seconds)


def prompt(length, seed=0):
    return random.Random(seed).choices((0, 1), k=length)


def until_answered(pipeline, request, *others):
    """The seconds of each step from its arrival to its first token."""
    first = len(pipeline.results)
    pipeline.scheduler.add([request, *others])
    while not pipeline.answer(request.id):
        assert len(pipeline.results) < 20_000
        pipeline.turn()
    return [result.seconds.forward for result in pipeline.results[first:]]


@pytest.mark.parametrize("streams", [1, 12])
@pytest.mark.parametrize(
    "costs",
    [{}, {"free_rows": 1}, {"free_rows": 200, "attention": 20_000}, {"step": 0.3, "free_rows": 6}, {"noise": 0.05}],
    ids=str,
)
def test_gaps_stay_within_three_times_and_the_long_prompt_keeps_most_of_its_speed(costs, streams):
    long = make_request("long", prompt(max(2000, 60 * costs.get("free_rows", 0))), 1)  # long enough to take many steps
    by_itself = sum(until_answered(machine(**costs), long))
    quiet, pipeline = machine(**costs), machine(**costs)
    for each in quiet, pipeline:
        for index in range(streams):
            each.scheduler.add([make_request(str(index), prompt(20, index + 1), 5000)])
        each.turn(40)
    gaps = until_answered(pipeline, long)
    quiet.turn(len(gaps))
    assert max(gaps) <= 3 * max(result.seconds.forward for result in quiet.results[40:])
    assert by_itself / sum(gaps) >= 0.6


def test_a_stream_that_begins_during_a_long_prompt_is_not_held_up():
    pipeline = machine()
    pipeline.scheduler.add([make_request("long", prompt(6000), 1)])
    pipeline.turn(3)
    until_answered(pipeline, make_request("stream", prompt(5, 1), 5000))
    first = len(pipeline.results)
    pipeline.turn(100)
    assert not pipeline.answer("long")
    assert max(result.seconds.forward for result in pipeline.results[first:]) <= 3 * 0.01


def test_the_first_chunk_after_a_long_cached_prefix_holds_up_nobody():
    pipeline = machine()
    pipeline.run(make_request("first turn", prompt(16_000), 1))
    until_answered(pipeline, make_request("stream", prompt(5, 1), 5000))
    until_answered(pipeline, make_request("at the start of a context", prompt(300, 2), 1))
    assert max(until_answered(pipeline, make_request("second turn", prompt(16_200), 1))) <= 3 * 0.01


@pytest.mark.parametrize("streams", [0, 1])
@pytest.mark.parametrize("ahead", ["nothing", "other long prompts", "choices that wait for their prefix"])
@pytest.mark.parametrize("turns", [1, 5, 66])
def test_a_short_prompt_is_answered_within_three_steps(streams, ahead, turns):
    pipeline = machine()
    if streams:
        until_answered(pipeline, make_request("stream", prompt(5, 1), 5000))
    tokens = prompt(19_000)
    pipeline.scheduler.add([make_request("long", tokens, 1)])
    for index in range(0 if ahead == "nothing" else 40):
        pipeline.scheduler.add([make_request(str(index), tokens if "choices" in ahead else prompt(999, index + 2), 1)])
    pipeline.turn(turns)
    pipeline.send()
    assert len(until_answered(pipeline, make_request("short", [1, 1], 1))) <= 3
    assert not pipeline.answer("long")


def test_long_prompts_end_whatever_keeps_arriving():
    pipeline = machine()
    pipeline.scheduler.add([make_request(name, prompt(1500, name), 1) for name in "ab"])
    for index in range(60):
        pipeline.scheduler.add([make_request(f"{index} {i}", prompt(60, f"{index} {i}"), 1) for i in range(8)])
        pipeline.turn()
    assert pipeline.scheduler.load().waiting > 50
    assert pipeline.answer("a")
    assert pipeline.answer("b")


def test_equal_prompts_end_one_after_the_other():
    pipeline = machine()
    until_answered(pipeline, *(make_request(name, prompt(2000, name), 1) for name in "abc"))
    assert sum(result.rows for result in pipeline.results) < 2600


@pytest.mark.parametrize(
    ("rows_a_second", "seconds"), [(40, LONGEST_SECONDS), (300, EFFICIENT_ROWS / 300), (3000, BRISK_SECONDS)]
)
def test_with_no_stream_a_step_is_as_short_as_efficiency_allows(rows_a_second, seconds):
    pipeline = Pipeline(LARGE, CachelessWorker, seconds=lambda positions: (4 + len(positions)) / rows_a_second)
    steps = until_answered(pipeline, make_request("long", prompt(10_000), 1))
    assert 0.6 * seconds < median(steps) < 1.1 * seconds


def test_a_worker_too_slow_for_any_allowance_still_advances():
    pipeline = Pipeline(LARGE, CachelessWorker, seconds=lambda positions: 100.0 * len(positions))
    assert until_answered(pipeline, make_request("long", prompt(500), 1))


@pytest.mark.parametrize("total", [100, 110, 1000])
def test_streams_beside_a_long_prompt_take_blocks_among_its_own(total):
    pool = BlockPool(total)
    taken = pool.take(100)
    later = [pool.take(1)[0] for _ in range(total - 100)]
    assert sorted(taken + later) == list(range(total))
    assert all(block < max(taken) for block in later[:25])
