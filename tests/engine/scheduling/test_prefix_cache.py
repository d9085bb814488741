import pytest

from test_support.strict_worker import Pipeline, answer_alone, make_capacity, make_request

PROMPT = (0, 1, 1, 0, 1, 0, 0, 0)


def test_a_wholly_cached_prompt_recomputes_its_last_block():
    pipeline = Pipeline(make_capacity())
    pipeline.run(make_request("first", PROMPT))
    pipeline.run(make_request("again", PROMPT))
    assert pipeline.cached_tokens("again") == len(PROMPT) - 2
    events = pipeline.scheduler.drain_events()
    assert (events.cache_queries, events.cache_hits) == (2 * len(PROMPT), len(PROMPT) - 2)
    assert pipeline.scheduler.drain_events().cache_queries == 0


@pytest.mark.parametrize("accuracy", [0, 1])
@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_an_answer_is_cached_up_to_its_last_computed_block(accuracy, max_tokens):
    pipeline = Pipeline(make_capacity(), lookahead=5, accuracy=accuracy)
    pipeline.run(make_request("turn 1", PROMPT, max_tokens))
    pipeline.run(make_request("turn 2", [*PROMPT, *pipeline.answer("turn 1"), 1, 1]))
    assert pipeline.cached_tokens("turn 2") == (len(PROMPT) + max_tokens - 1) // 2 * 2


def test_equal_blocks_after_different_beginnings_are_not_shared():
    pipeline = Pipeline(make_capacity())
    pipeline.run(make_request("a", [0, 0, 1, 1, 0], 1), make_request("b", [1, 0, 0, 1, 0], 1))
    pipeline.run(make_request("mixed", [1, 0, 1, 1, 0]))
    assert pipeline.cached_tokens("mixed") == 2


@pytest.mark.parametrize("salt", ["other", "\ud800"])
def test_salts_share_nothing(salt):
    pipeline = Pipeline(make_capacity())
    for name, cache_salt in [("plain", ""), ("salted", salt), ("salted again", salt)]:
        pipeline.run(make_request(name, PROMPT, cache_salt=cache_salt))
    assert [pipeline.cached_tokens(name) for name in pipeline.outputs] == [0, 0, 6]


def test_nothing_is_shared_with_the_cache_off():
    pipeline = Pipeline(make_capacity(prefix_caching=False))
    pipeline.run(make_request("a", PROMPT), make_request("b", PROMPT))
    pipeline.run(make_request("c", PROMPT))
    assert [pipeline.cached_tokens(name) for name in "abc"] == [0, 0, 0]
    assert len(pipeline.steps[0].starts) == 2


def test_a_prompt_to_be_scored_is_computed_though_cached():
    pipeline = Pipeline(make_capacity())
    pipeline.run(make_request("first", PROMPT))
    pipeline.run(make_request("echo", PROMPT, score_prompt=True))
    assert pipeline.cached_tokens("echo") == 0


def test_choices_wait_for_the_first_ones_prompt():
    pipeline = Pipeline(make_capacity(token_budget=4))
    pipeline.scheduler.add([make_request(str(seed), PROMPT, seed=seed) for seed in range(3)])
    pipeline.run()
    assert [pipeline.cached_tokens(name) for name in "012"] == [0, 6, 6]


def test_choices_go_on_when_the_first_is_aborted():
    pipeline = Pipeline(make_capacity(token_budget=3))
    choices = [make_request(str(seed), PROMPT, seed=seed) for seed in range(3)]
    pipeline.scheduler.add(choices)
    pipeline.turn()
    pipeline.scheduler.abort("0")
    pipeline.run()
    assert all(pipeline.answer(request.id) == answer_alone(request, 33) for request in choices[1:])


def test_requests_racing_on_a_prefix_compute_it_once():
    pipeline = Pipeline(make_capacity())
    pipeline.run(make_request("a", [*PROMPT, 0, 0, 0], 1), make_request("b", [*PROMPT, 1, 1, 1], 1))
    assert sum(result.rows for result in pipeline.results) == len(PROMPT) + 3 + 3


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pipeline = Pipeline(make_capacity(blocks=10, max_model_len=12))
    for name, salt, prompt in [("a", "a", PROMPT), ("b", "b", PROMPT), ("a again", "a", PROMPT), ("c", "c", PROMPT)]:
        pipeline.run(make_request(name, prompt, 1, cache_salt=salt))
    pipeline.run(make_request("a last", PROMPT, 1, cache_salt="a"))
    pipeline.run(make_request("b last", PROMPT, 1, cache_salt="b"))
    assert (pipeline.cached_tokens("a last"), pipeline.cached_tokens("b last")) == (6, 2)


def test_blocks_that_cache_nothing_are_reused_before_new_memory_is_touched():
    pipeline = Pipeline(make_capacity(blocks=1000, prefix_caching=False), lookahead=0)
    for index in range(20):
        pipeline.run(make_request(str(index), PROMPT, 5))
    assert {block for block, _ in pipeline.worker.slots} == set(range(6))


@pytest.mark.parametrize("blocks", [32, 40, 56])
def test_hits_are_the_same_with_speculation_off(blocks):
    def hits(lookahead):
        pipeline = Pipeline(make_capacity(blocks=blocks, first_lookahead=lookahead), lookahead=lookahead, accuracy=0.5)
        for index, salt in enumerate("abcadbeacfbadcefab"):
            pipeline.run(make_request(str(index), PROMPT * 2, 9, cache_salt=salt))
        return [pipeline.cached_tokens(name) for name in pipeline.outputs]

    plain = hits(lookahead=0)
    assert any(0 < tokens < 14 for tokens in plain)
    assert hits(lookahead=300) == plain
