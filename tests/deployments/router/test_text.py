"""Text, logprobs and counts, on exact tokens."""

import math

import pytest

from deployments.router.dialects.schemas import replies
from engine.protocol import Finish, Logprobs
from test_support.api import HELLO, chunks_of, saying, strict_json, tokens_of

MIXED = "a😁 日本語 𠮷\u2028é"


pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai client says so of /v1/completions


def texts(api, **fields):
    """The answer from both routes, whole and streamed through the openai client."""
    chat, completions = api.client.chat.completions, api.client.completions
    streamed_chat = chat.create(model="tiny", messages=HELLO, stream=True, **fields)
    streamed = completions.create(model="tiny", prompt="a", stream=True, **fields)
    return {
        "".join(chunk.choices[0].delta.content or "" for chunk in streamed_chat),
        "".join(chunk.choices[0].text for chunk in streamed),
        chat.create(model="tiny", messages=HELLO, **fields).choices[0].message.content,
        completions.create(model="tiny", prompt="a", **fields).choices[0].text,
    }


def scored(steps, logprob=-1.0, top=()):
    return [step | {"logprobs": (Logprobs(logprob, top),) * len(step["tokens"])} for step in steps]


@pytest.mark.parametrize("per_step", [1, 2, 3, 64])
def test_a_character_split_across_steps_arrives_whole(api, per_step):
    api.backend.play(*saying(MIXED, per_step))
    assert texts(api) == {MIXED}


def test_an_answer_that_ends_inside_a_character_ends_with_a_replacement(api):
    api.backend.play({"tokens": tokens_of("a😁")[:-1], "finish": Finish("length")})
    assert texts(api) == {"a\ufffd"}


def test_no_part_of_a_stop_string_is_streamed(api):
    api.backend.play(*saying("a EN b END!", finish=Finish("stop", cut=4, stop="END")))
    assert texts(api, stop="END") == {"a EN b "}
    assert api.chat(stop="END").json()["choices"][0]["stop_reason"] == "END"


def test_special_tokens_are_skipped_unless_asked_for(api):
    api.backend.play(*saying("a<|im_start|>b"))
    assert texts(api) == {"ab"}
    assert texts(api, extra_body={"skip_special_tokens": False}) == {"a<|im_start|>b"}


def test_chat_logprobs_hold_the_true_bytes_streamed_or_not(api):
    api.backend.play(*scored(saying(MIXED), top=((tokens_of("😁")[-1], -0.5),)))
    reply = api.chat(logprobs=True, top_logprobs=1).json()
    content = replies.ChatCompletion.model_validate(reply).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content) == MIXED.encode()
    assert content[0].top_logprobs == [replies.Alternative(token="bytes:\\x81", logprob=-0.5, bytes=[0x81])]
    _, *chunks = chunks_of(api.chat(logprobs=True, top_logprobs=1, stream=True))
    streamed = [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]]
    assert streamed == reply["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize("logprob", [-math.inf, math.nan])
def test_logprobs_are_always_json_even_for_a_padding_id(api, logprob):
    api.backend.play(*scored(saying("a"), logprob, top=((10**6, logprob),)))
    (entry,) = strict_json(api.chat(logprobs=True, top_logprobs=1).text)["choices"][0]["logprobs"]["content"]
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999
    assert strict_json(api.complete(logprobs=1).text)["choices"][0]["logprobs"]["token_logprobs"] == [-9999]


def test_a_reply_with_very_many_logprobs_is_complete(api):
    api.backend.play(*scored(saying("x" * 600, per_step=100), top=tuple((token, -2.0) for token in range(20))))
    content = api.chat(logprobs=True, top_logprobs=20).json()["choices"][0]["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in content] == [20] * 600


@pytest.mark.parametrize("prompt", ["日本 the cat", tokens_of("日本 the cat")])
@pytest.mark.parametrize(("max_tokens", "answer"), [(0, ""), (1, " and")])
def test_echo_scores_the_prompt_as_its_chunks_come(api, prompt, max_tokens, answer):
    first, *rest = (Logprobs(-float(place), ()) for place in (1, 2, 3))
    (last,) = scored(saying(" and", finish=Finish("length")), -4.0)
    api.backend.play({}, {"prompt_logprobs": (first,)}, last | {"prompt_logprobs": tuple(rest)})
    reply = replies.Completion.model_validate(api.complete(prompt, echo=True, logprobs=0, max_tokens=max_tokens).json())
    (choice,), count = reply.choices, 4 + max_tokens
    assert api.backend.requests[0].score_prompt
    assert (choice.text, choice.finish_reason) == ("日本 the cat" + answer, "length")
    assert choice.logprobs.tokens == ["日", "本", " the", " cat", " and"][:count]
    assert choice.logprobs.token_logprobs == [None, -1, -2, -3, -4][:count]
    assert choice.logprobs.top_logprobs[:2] == [None, {"本": -1}]
    assert choice.logprobs.text_offset == [0, 1, 2, 6, 10][:count]
    assert reply.usage.completion_tokens == max_tokens


def test_the_figures_are_a_recount_of_the_outputs(api):
    steps = [
        {},
        {"tokens": (40,)},
        {
            "tokens": (41, 42, 43, 44),
            "drafted_by": ("prediction",) * 2 + ("lookup",) * 3,
            "accepted": 3,
            "draft_rows": 12,
        },
        {"tokens": (45,), "drafted_by": ("prediction",) * 3, "draft_rows": 3, "finish": Finish("length")},
    ]
    api.backend.play(*(step | {"cached_tokens": 16} for step in steps))
    reply = api.complete([5] * 20, n=2).json()
    assert reply["usage"] == {
        "prompt_tokens": 20,
        "completion_tokens": 12,
        "total_tokens": 32,
        "prompt_tokens_details": {"cached_tokens": 16},
        "completion_tokens_details": {
            "reasoning_tokens": 0,
            "accepted_prediction_tokens": 4,
            "rejected_prediction_tokens": 6,
        },
    }
    assert reply["metrics"]["speculative_decoding"] == {
        "num_steps": 6,
        "num_spec_steps": 4,
        "num_draft_tokens": 16,
        "num_draft_rows": 30,
        "num_accepted_draft_tokens": 6,
        "draft_acceptance_rate": 6 / 16,
        "mean_acceptance_length": 2.5,
        "by_proposer": {"prediction": {"drafted": 10, "accepted": 4}, "lookup": {"drafted": 6, "accepted": 2}},
    }
    *chunks, last = chunks_of(api.complete([5] * 20, n=2, stream=True, stream_options={"include_usage": True}))
    assert (last["choices"], last["usage"], last["metrics"]) == ([], reply["usage"], reply["metrics"])
    assert all(chunk["usage"] is None for chunk in chunks)


def test_a_request_without_drafts_counts_none(api):
    speculation = api.chat().json()["metrics"]["speculative_decoding"]
    assert (speculation["num_spec_steps"], speculation["num_draft_tokens"], speculation["by_proposer"]) == (0, 0, {})


def test_usage_is_streamed_only_on_request(api):
    api.backend.play(*saying("xyz"))
    assert not any("usage" in chunk for chunk in chunks_of(api.chat(stream=True)))
    _, *chunks = chunks_of(api.chat(stream=True, stream_options={"continuous_usage_stats": True}))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3]
