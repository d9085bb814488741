"""Blocks of two tokens and a vocabulary of two make every edge common."""

import random

import pytest

from test_support.strict_worker import Pipeline, answer_alone, make_capacity, make_request


def draw_capacity(rng):
    max_model_len = rng.randint(2, 28)
    block_size = rng.choice([1, 2, 2, 2, 3])
    return make_capacity(
        blocks=-(-(max_model_len - 1) // block_size) + rng.choice([0, 0, 1, 3, 10, 40]),
        block_size=block_size,
        max_model_len=max_model_len,
        max_sequences=rng.randint(1, 8),
        token_budget=rng.choice([1, 2, 3, 7, 64]),
        first_lookahead=rng.choice([0, 2, 300]),
        prefix_caching=rng.random() < 0.85,
    )


def draw_choices(rng, name, max_model_len):
    prompt = [int(rng.random() < 0.2) for _ in range(rng.randint(1, rng.randint(1, max_model_len - 1)))]
    max_tokens = rng.randint(1, 30)
    fields = {
        "may_stop": rng.random() < 0.5,
        "score_prompt": rng.random() < 0.15,
        "max_draft_tokens": rng.choice([None, None, None, 0, 2]),
        "cache_salt": rng.choice(["", "", "", "other"]),
        "priority": rng.choice([0, 0, 0, -1, 1]),
    }
    choices = range(rng.choice([1, 1, 1, 3]))
    return [make_request(f"{name}-{i}", prompt, max_tokens, seed=rng.randrange(3), **fields) for i in choices]


def play(seed):
    rng = random.Random(seed)
    capacity = draw_capacity(rng)
    pipeline = Pipeline(capacity, seed=seed, accuracy=rng.choice([0, 0.7, 1]), failing={"7-0", "20-1"})
    requests, seen_at_abort = {}, {}
    for turn in range(80):
        if rng.random() < 0.3:
            choices = draw_choices(rng, turn, capacity.max_model_len)
            pipeline.scheduler.add(choices)
            requests.update({request.id: request for request in choices})
        if requests and rng.random() < 0.1:
            request_id = rng.choice(list(requests)[-6:])
            pipeline.scheduler.abort(request_id)
            seen_at_abort.setdefault(request_id, len(pipeline.outputs[request_id]))
        if rng.random() < 0.8:
            pipeline.send()
        if pipeline.in_flight and rng.random() < 0.8:
            pipeline.receive()
    pipeline.run()

    for request_id, request in requests.items():
        outputs, answer = pipeline.outputs[request_id], pipeline.answer(request_id)
        expected = answer_alone(request, capacity.max_model_len)
        assert not any(output.finish for output in outputs[:-1])
        if request_id in seen_at_abort:
            assert len(outputs) == seen_at_abort[request_id]
            assert answer == expected[: len(answer)]
        elif request_id in pipeline.worker.failing:
            assert outputs[-1].finish.reason == "error"
        else:
            assert outputs[-1].finish
            assert answer == expected
            scored = sum(len(output.prompt_logprobs) for output in outputs)
            assert scored == (len(request.prompt) - 1 if request.score_prompt else 0)
    return pipeline


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_every_request_gets_its_own_answer_and_every_block_comes_back(first_seed):
    events = [play(seed).scheduler.drain_events() for seed in range(first_seed, first_seed + 100)]
    assert sum(event.preemptions for event in events) > 50
    assert sum(event.cache_hits for event in events) > 500
