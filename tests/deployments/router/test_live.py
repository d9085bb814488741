"""The openai client against a real engine, on a tiny random model."""

import json
from dataclasses import replace
from typing import Literal

import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM

from engine.local import LocalEngine
from engine.worker.startup import start_worker
from test_support.api import HELLO, EngineBackend, chunks_of, serve, tokens_of, wait_until

SAMPLED = {"seed": 3, "temperature": 1.0, "ignore_eos": True, "return_token_ids": True}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


class Home(BaseModel):
    pet: Pet
    floor: Literal[1, 2] | None


@pytest.fixture(scope="module")
def live(api_plan):
    speculation = replace(api_plan.config.speculative_config, method="ngram", adaptive=False, num_speculative_tokens=4)
    config = replace(api_plan.config, speculative_config=speculation, num_gpu_blocks_override=256)
    plan = replace(api_plan, config=replace(config, max_num_batched_tokens=24))
    with EngineBackend(LocalEngine(start_worker(plan, threads=1))) as backend, serve(plan, backend) as served:
        yield served


def only_choice(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice


def streamed_text(response):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks_of(response))


@pytest.mark.parametrize("max_tokens", [1, 2, 5, 24])
def test_the_joined_stream_is_the_unstreamed_text(live, max_tokens):
    choice = only_choice(live.complete(max_tokens=max_tokens, **SAMPLED))
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (max_tokens, "length")
    assert streamed_text(live.complete(max_tokens=max_tokens, stream=True, **SAMPLED)) == choice["text"]


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_text_at_its_first_place(live, include):
    fields = {**SAMPLED, "max_tokens": 24, "logit_bias": dict.fromkeys(tokens_of("Hello world cat日本 the"), 30)}
    text = only_choice(live.complete(**fields))["text"]
    stop = text[12:19]
    fields |= {"stop": stop, "include_stop_str_in_output": include}
    choice = only_choice(live.complete(**fields))
    assert (choice["text"], choice["stop_reason"]) == (text[: text.index(stop)] + stop * include, stop)
    assert streamed_text(live.complete(stream=True, **fields)) == choice["text"]


def test_choices_differ_and_repeat_under_a_seed(live):
    def answers(**fields):
        return [
            tuple(choice["token_ids"]) for choice in live.chat(n=3, max_tokens=8, **SAMPLED, **fields).json()["choices"]
        ]

    first = answers()
    assert len(set(first)) == 3
    assert first == answers(num_speculative_tokens=0)


def test_echoed_logprobs_agree_with_transformers_even_on_a_cached_prompt(live, api_plan):
    prompt = torch.tensor(tokens_of("The cat and the world, 日本語. " * 5))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(api_plan.config.model)(prompt[None]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, prompt[1:, None])[:, 0].tolist()
    cached = [live.complete(prompt.tolist(), max_tokens=1).json()["usage"]["prompt_tokens_details"] for _ in "12"]
    assert cached[0]["cached_tokens"] == 0 < cached[1]["cached_tokens"]
    choice = only_choice(live.complete(prompt.tolist(), echo=True, logprobs=1, max_tokens=0))
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)


def test_a_prediction_changes_only_the_figures(live):
    fields = {**SAMPLED, "max_tokens": 16, "logit_bias": dict.fromkeys(tokens_of("Hello world cat and the"), 30)}
    plain = live.chat(num_speculative_tokens=0, **fields).json()
    predicted = live.chat(prediction={"content": plain["choices"][0]["message"]["content"]}, **fields).json()
    assert predicted["choices"] == plain["choices"]
    assert plain["metrics"]["speculative_decoding"]["num_draft_tokens"] == 0
    assert 0 < predicted["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] <= 16
    assert predicted["usage"]["completion_tokens"] == 16


def test_parse_and_the_streaming_helper_give_a_pydantic_model(live):
    fields = {"model": "tiny", "messages": HELLO, "response_format": Home, "seed": 1}
    parsed = live.client.chat.completions.parse(**fields).choices[0].message.parsed
    assert isinstance(parsed, Home)
    with live.client.chat.completions.stream(**fields) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "adopt"}}])
def test_a_tool_loop_of_two_turns(live, tool_choice):
    tools = [{"type": "function", "function": {"name": "adopt", "parameters": Pet.model_json_schema()}}]
    create = live.client.chat.completions.create
    first = create(
        model="tiny", messages=HELLO, tools=tools, tool_choice=tool_choice, parallel_tool_calls=False, seed=1
    )
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "adopt")
    Pet.model_validate(json.loads(call.function.arguments))

    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is called Tom."}]
    second = create(model="tiny", messages=messages, tools=tools, tool_choice="none", max_completion_tokens=4, seed=1)
    assert second.choices[0].message.tool_calls is None
    assert call.function.arguments in live.last_prompt()
    assert "It is called Tom." in live.last_prompt()


def test_a_stream_that_is_closed_frees_its_blocks(live):
    with live.client.chat.completions.create(
        model="tiny", messages=HELLO, stream=True, n=2, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
        assert live.backend.engine.scheduler.load().used_blocks > 0
    wait_until(lambda: not live.backend.running and live.backend.engine.scheduler.idle)
    assert live.backend.engine.scheduler.load().used_blocks == 0
