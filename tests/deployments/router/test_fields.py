"""What a request's fields ask of the engine, as real clients send them."""

import logging
from dataclasses import replace

import pytest

from deployments.router.dialects.schemas import replies
from deployments.router.dialects.schemas.chat import ChatRequest
from deployments.router.dialects.schemas.completions import CompletionRequest
from deployments.router.http.validation import Validator
from engine.protocol import Finish, Logprobs, Sampling, Stopping
from test_support.api import HELLO, ScriptedBackend, refusal_of, serve, tokens_of


def sent(api, response):
    assert response.status_code == 200, response.text
    return api.backend.requests[-1]


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_every_option_reaches_the_engine(api, route):
    sampling = {"seed": 7, "temperature": 0.3, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
    sampling |= {"presence_penalty": 0.5, "frequency_penalty": -0.5}
    response = getattr(api, route)(
        **sampling,
        logit_bias={"9": -100},
        max_tokens=9,
        min_tokens=2,
        ignore_eos=True,
        stop=["END", ""],
        stop_token_ids=[4],
        include_stop_str_in_output=True,
        skip_special_tokens=False,
        prediction={"type": "content", "content": [{"type": "text", "text": "a\r\n"}, {"type": "text", "text": "b"}]},
        num_speculative_tokens=0,
        cache_salt="salt",
        priority=-3,
    )
    request = sent(api, response)
    assert request.sampling == Sampling(**sampling, logit_bias=((9, -100.0),))
    assert request.stopping == Stopping(9, 2, True, (4,), ("END",), True, False)
    assert (request.prediction, request.max_draft_tokens) == ("a\r\nb", 0)
    assert (request.cache_salt, request.priority) == ("salt", -3)


def test_sampling_defaults_are_the_models_and_zero_overrides_them(api, api_plan):
    assert api_plan.sampling_defaults.top_k == 20
    assert sent(api, api.chat(seed=0)).sampling == replace(api_plan.sampling_defaults, seed=0)
    sampling = sent(api, api.chat(temperature=0, top_k=-1)).sampling
    assert (sampling.temperature, sampling.top_k) == (0, 0)
    assert sent(api, api.chat(top_p=0)).sampling.top_k == 1


def test_max_tokens_defaults_as_at_openai(api, api_plan):
    request = sent(api, api.chat())
    assert len(request.prompt) + request.stopping.max_tokens == api_plan.max_model_len
    assert sent(api, api.chat(max_tokens=3, max_completion_tokens=5)).stopping.max_tokens == 5
    assert sent(api, api.complete()).stopping.max_tokens == 16
    assert sent(api, api.complete([5] * (api_plan.max_model_len - 1))).stopping.max_tokens == 1


@pytest.mark.parametrize(("route", "schema"), [("chat", ChatRequest), ("complete", CompletionRequest)])
def test_null_means_absent(api, route, schema):
    nulls = dict.fromkeys({*schema.model_fields, *schema.unsupported} - {"messages", "prompt", "seed"})
    send = getattr(api, route)
    unnamed = {"id": "", "public_id": ""}
    assert replace(sent(api, send(seed=1, **nulls)), **unnamed) == replace(sent(api, send(seed=1)), **unnamed)


def test_the_generation_configs_max_new_tokens_is_a_default_and_no_ceiling(api_plan):
    with serve(replace(api_plan, max_new_tokens=7), ScriptedBackend()) as api:
        limits = [
            sent(api, send(**fields)).stopping.max_tokens
            for fields in ({}, {"max_tokens": 20})
            for send in (api.chat, api.complete)
        ]
    assert limits == [7, 7, 20, 20]


def test_a_prompt_is_truncated_on_the_side_that_is_asked_for(api, api_plan):
    prompt = list(range(5, 15))
    assert sent(api, api.complete(prompt, truncate_prompt_tokens=3)).prompt == (12, 13, 14)
    assert sent(api, api.complete(prompt, truncate_prompt_tokens=3, truncation_side="right")).prompt == (5, 6, 7)
    assert api.complete("~~b", truncate_prompt_tokens=2, echo=True).json()["choices"][0]["text"] == "~bHello"
    long = [{"role": "user", "content": "~" * 40_000}]
    request = sent(api, api.chat(long, truncate_prompt_tokens=-1, max_tokens=8))
    assert len(request.prompt) == api_plan.max_model_len - 8
    assert api.last_prompt().endswith("~<|im_end|>\n<|im_start|>assistant\n")


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(api):
    assert sent(api, api.chat(bad_words=["cat", " cat"])).bad_words == (tokens_of("cat"), tokens_of(" cat"))
    assert refusal_of(api.chat(bad_words=["cat", " "]))["param"] == "bad_words[1]"


def test_a_structural_tag_is_a_response_format_in_either_spelling(api):
    newer = {"format": {"type": "const_string", "value": "a"}}
    older = {"structures": [{"begin": "<a>", "schema": {"type": "null"}, "end": "</a>"}], "triggers": ["<a>"]}
    for tag in newer, older:
        as_format = sent(api, api.chat(response_format={"type": "structural_tag", **tag})).grammar
        assert (
            as_format.serialized == sent(api, api.chat(structured_outputs={"structural_tag": tag})).grammar.serialized
        )


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_prompt_logprobs_come_by_id_with_ranks(api, route):
    def script(request):
        scores = (Logprobs(-3.0, ((5, -1.0), (6, -2.0)), 4),) * (len(request.prompt) - 1)
        return [{"prompt_logprobs": scores[:1]}, {"prompt_logprobs": scores[1:], "finish": Finish("length")}]

    api.backend.script = script
    response = getattr(api, route)(prompt_logprobs=2)
    request, reply = sent(api, response), response.json()
    (replies.ChatCompletion if route == "chat" else replies.Completion).model_validate(reply)
    assert (request.score_prompt, request.logprobs, reply["choices"][0]["logprobs"]) == (True, None, None)
    first, *rest = (reply if route == "chat" else reply["choices"][0])["prompt_logprobs"]
    assert first is None
    ranks = [{int(token): (entry["logprob"], entry["rank"]) for token, entry in each.items()} for each in rest]
    assert ranks == [{token: (-3.0, 4), 5: (-1.0, 1), 6: (-2.0, 2)} for token in request.prompt[1:]]


def test_stop_may_be_one_string(api):
    assert sent(api, api.chat(stop="END")).stopping.strings == ("END",)


def test_text_parts_and_the_developer_role_are_understood(api):
    parts = [{"type": "input_text", "text": "a"}, {"type": "text", "text": "{{ 1 + 1 }}"}]
    sent(api, api.chat([{"role": "developer", "content": parts}], add_generation_prompt=False))
    assert api.last_prompt() == "<|im_start|>system\na\n{{ 1 + 1 }}<|im_end|>\n"


def test_the_final_message_can_be_continued(api):
    sent(api, api.chat([*HELLO, {"role": "assistant", "content": "The cat"}], continue_final_message=True))
    assert api.last_prompt().endswith("<|im_start|>assistant\nThe cat")


@pytest.mark.parametrize("content_type", [None, "text/plain", "application/x-www-form-urlencoded"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_body_is_json_whatever_its_label_encoding_or_line_ends(api, content_type, encoding):
    body = '\r\n{\r\n\r\n  "prompt": "日本"\r\n}\r\n\r\n'.encode(encoding)
    headers = {"content-type": content_type} if content_type else {}
    assert sent(api, api.http.post("/v1/completions", content=body, headers=headers)).prompt == tokens_of("日本")


def test_unsupported_fields_that_ask_for_nothing_pass(api):
    sent(api, api.chat(best_of=1, store=True, modalities=["text"], use_beam_search=False, tools=[], tool_choice="auto"))


def seeds(api, **fields):
    api.backend.requests.clear()
    sent(api, api.chat(n=3, **fields))
    return [request.sampling.seed for request in api.backend.requests]


@pytest.mark.parametrize("seed", [0, -1, 2**70])
def test_each_choice_has_its_own_seed_which_repeats(api, seed):
    assert seeds(api, seed=seed) == seeds(api, seed=seed)
    assert len({*seeds(api, seed=seed), *seeds(api, seed=seed + 1), *seeds(api), *seeds(api)}) == 12
    assert all(0 <= each < 2**63 for each in seeds(api, seed=seed))


def test_the_servers_seed_repeats_the_seeds_of_unseeded_requests(api_plan):
    def run():
        with serve(replace(api_plan, config=replace(api_plan.config, seed=5)), ScriptedBackend()) as api:
            return seeds(api) + seeds(api)

    first = run()
    assert first == run()
    assert len(set(first)) == 6


def test_unknown_fields_are_ignored_and_logged_escaped_at_a_bounded_rate(caplog):
    now = 0
    validator = Validator(lambda: now)
    with caplog.at_level(logging.WARNING, "forerun"):
        for now in (0, 1, 11):
            request = validator.validate(CompletionRequest, {"prompt": "a", f"x{now}\n" + "y" * 9999: 1})
            assert request.prompt == "a"
    assert [line.split(": ")[1][:6] for line in caplog.messages] == ["'x0\\ny", "'x11\\n"]
    assert all(len(line) < 200 for line in caplog.messages)
