"""Draws requests and engines, and checks each answer against that of the request run alone with speculation off."""

import contextlib
import dataclasses
import json
import logging.handlers
import random

import jsonschema

from engine.grammar.spec import from_json_schema, from_regex
from engine.protocol import ThinkingBudget
from test_support.engine import Answer, Scripted
from test_support.grammars import random_schema

MAX_MODEL_LEN = 96


def draw_request(rig, rng, id, stem):
    """Returns the request, and its schema if it has one."""

    def sometimes(**options):
        return {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.3}

    prompt = stem[: rng.randint(0, len(stem))] + rng.choices(range(3, 12), k=rng.randint(1, 12))
    options = sometimes(
        top_k=[1, 3, 40],
        top_p=[0.1, 0.8],
        min_p=[0.05, 0.3],
        repetition_penalty=[0.7, 1.3],
        presence_penalty=[-1.0, 0.8],
        frequency_penalty=[-0.5, 0.6],
        logit_bias=[((2, 6.0),), ((5, 9.0), (6, 9.0)), ((9, -100.0),)],
        min_tokens=[1, 6],
        ignore_eos=[True],
        token_ids=[(5,), tuple(range(100, 115))],
        strings=[("e",), ("#$", " t", "é")],
        include_stop=[True],
        skip_special_tokens=[False],
        score_prompt=[True],
        prompt_logprobs=[0, 2],
        logprob_token_ids=[(9, 4)],
        bad_words=[((5,), (6, 6), (7, 8, 9)), tuple((token, token) for token in range(300))],
        thinking_budget=[ThinkingBudget(3, "", "</think>")],
        max_draft_tokens=[0, 1, 4],
        cache_salt=["a"],
        priority=[-1, 1],
    )
    schema = random_schema(rng, depth=1) if rng.random() < 0.3 else None
    if schema:
        options["spec"] = from_json_schema(schema, "schema")
    elif rng.random() < 0.1:
        options["spec"] = from_regex("(the cat|[0-9]+ 日本)+", "regex")
    temperature, logprobs = rng.choice([0, 0, 1e-7, 0.7, 1.5]), rng.choice([0, 3])
    options |= {"seed": rng.getrandbits(64), "max_tokens": rng.randint(1, 60)}
    return rig.request(prompt, id, temperature=temperature, logprobs=logprobs, **options), schema


def draw_engine(rig, rng, answers):
    block_size = rng.choice([1, 2, 5, 16])
    error_rate = rng.choice([None, None, 0.0, 0.3, 1.0])
    return rig.engine(
        [] if error_rate is None else [Scripted(answers, error_rate, rng.choice([0, 2, 5]))],
        rng.choice([None, None, "small", "twin", "self"]),
        method=rng.choice(["none", "ngram", "suffix", "recycling"]),
        ceiling=rng.choice([1, 3, 8, 300]),
        adaptive=rng.random() < 0.3,
        speculative={"tree_rows": rng.choice([None, 0, 3, 15, 15, 70])},
        max_model_len=MAX_MODEL_LEN,
        block_size=block_size,
        blocks=-(-(MAX_MODEL_LEN - 1) // block_size) * rng.choice([1, 1, 2, 8]),
        token_budget=rng.choice([1, 7, 20, 64, 512]),
        max_sequences=rng.choice([2, 16]),
        prefix_caching=rng.random() < 0.8,
        snapshots=rng.choice([1, 3, 16]) if rig.plan.target.recurrent else 0,
    )


@contextlib.contextmanager
def no_errors_logged():
    """A proposer's error only ends its drafts, which leaves the answers right and the test blind."""
    logger, kept = logging.getLogger("forerun"), logging.handlers.BufferingHandler(capacity=1 << 30)
    kept.setLevel(logging.ERROR)
    logger.addHandler(kept)
    try:
        yield
    finally:
        logger.removeHandler(kept)
    assert not kept.buffer, f"an error was logged: {kept.format(kept.buffer[0])}"


@no_errors_logged()
def check_sameness(rig, seed):
    """Returns every output, and the scheduler's events."""
    rng = random.Random(seed)
    stem = rng.choices(range(3, 12), k=rng.randint(0, 50))
    waiting, expected = [], {}
    for index in range(rng.randint(1, 6)):
        request, schema = draw_request(rig, rng, str(index), stem)
        answer = expected[request.id] = rig.plain(request, MAX_MODEL_LEN)
        assert answer.finish.reason != "error"
        text = rig.text(answer)
        if schema and answer.finish.reason == "stop":
            jsonschema.validate(json.loads(text), schema)
        cut = rng.randint(0, len(text))
        prediction = rng.choice([None, text, text[:cut] + "the cat\r\n" + text[cut + 2 :]])
        waiting.append(dataclasses.replace(request, prediction=prediction))

    engine = draw_engine(rig, rng, {id: answer.tokens for id, answer in expected.items()})
    outputs = {id: [] for id in expected}
    aborted = set()
    while waiting or not engine.scheduler.idle:
        while waiting and rng.random() < 0.5:
            engine.scheduler.add([waiting.pop()])
        if rng.random() < 0.01:
            aborted.add(victim := rng.choice(list(expected)))
            engine.scheduler.abort(victim)
        for output in engine.step():
            outputs[output.request_id].append(output)

    for id, answer in expected.items():
        if id in aborted:
            tokens = sum((output.tokens for output in outputs[id]), ())
            assert tokens == answer.tokens[: len(tokens)]
        else:
            assert Answer.of(outputs[id]) == answer, f"seed {seed}, request {id}"
    assert engine.scheduler.load().used_blocks == 0
    return [output for each in outputs.values() for output in each], engine.scheduler.drain_events()
