"""What holds in chat, responses and messages alike."""

import json
import logging
import random
from dataclasses import replace

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from deployments.router.backend import Unavailable
from engine.protocol import Finish, Logprobs
from test_support.api import HELLO, ScriptedBackend, chunks_of, events_of, refusal_of, saying, serve, tokens_of

DIALECTS = ["chat", "respond", "message"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks outside", "parameters": SCHEMA}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION}],
    "respond": [{"type": "function", **FUNCTION}],
    "message": [{"name": "weather", "description": "Looks outside", "input_schema": SCHEMA}],
}
RESPONSE_EVENT, MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@pytest.mark.parametrize("variant", ["auto", "named", "schema"])
def test_the_same_request_in_any_dialect_asks_the_same_of_the_engine(agent, variant):
    cities = {"a": "Oslo", "b": "Rome"}
    calls = {key: {"name": "weather", "arguments": json.dumps({"city": city})} for key, city in cities.items()}
    chat = [
        {"role": "system", "content": "Be\nbrief"},
        *HELLO,
        {
            "role": "assistant",
            "reasoning": "So",
            "content": "Wait",
            "tool_calls": [{"id": key, "function": each} for key, each in calls.items()],
        },
        *({"role": "tool", "tool_call_id": key, "content": f"rain {key}"} for key in calls),
        {"role": "user", "content": "And?"},
    ]
    items = [
        *HELLO,
        {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "So"}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Wait", "annotations": []}],
        },
        *({"type": "function_call", "call_id": key, **each} for key, each in calls.items()),
        *({"type": "function_call_output", "call_id": key, "output": f"rain {key}"} for key in calls),
        {"role": "user", "content": [{"type": "input_text", "text": "And?"}]},
    ]
    said = [{"type": "thinking", "thinking": "So", "signature": "x"}, {"type": "text", "text": "Wait"}]
    said += [
        {"type": "tool_use", "id": key, "name": "weather", "input": {"city": city}} for key, city in cities.items()
    ]
    results = [{"type": "tool_result", "tool_use_id": key, "content": f"rain {key}"} for key in calls]
    turns = [
        *HELLO,
        {"role": "assistant", "content": said},
        {"role": "user", "content": [*results, {"type": "text", "text": "And?"}]},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be", "brief")]
    own = {
        "auto": [{}, {}, {}],
        "named": [
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
            {"tool_choice": {"type": "function", "name": "weather"}},
            {"tool_choice": {"type": "tool", "name": "weather"}},
        ],
        "schema": [
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
            {"output_format": {"type": "json_schema", "schema": SCHEMA}},
        ],
    }[variant]
    shared = {
        "seed": 3,
        "temperature": 0.5,
        "top_p": 0.9,
        "num_speculative_tokens": 2,
        "thinking_token_budget": 9,
        "request_id": "r",
    }
    responses = [
        agent.chat(chat, tools=TOOLS["chat"], max_tokens=9, stop="END", reasoning_effort="low", **shared, **own[0]),
        agent.respond(
            items,
            tools=TOOLS["respond"],
            max_output_tokens=9,
            stop="END",
            instructions="Be\nbrief",
            reasoning={"effort": "low"},
            **shared,
            **own[1],
        ),
        agent.message(
            turns,
            tools=TOOLS["message"],
            max_tokens=9,
            stop_sequences=["END"],
            system=system,
            output_config={"effort": "low"},
            **shared,
            **own[2],
        ),
    ]
    assert [response.text for response in responses if response.status_code != 200] == []
    first, *others = (replace(each, id="", grammar=each.grammar.serialized) for each in agent.backend.requests)
    assert others == [first, first]
    assert "lowsystem:Be\nbrief;user:Hello;assistant:<think>So</think>Wait<tool_call>" in agent.last_prompt()


def chat_parts(reply):
    (choice,) = reply.choices
    calls = [each.function.arguments for each in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning", None) or "", choice.message.content or "", calls, choice.finish_reason


def without_ids(items):
    return [item.model_dump(exclude={"id", "call_id", "parsed_arguments"}, exclude_none=True) for item in items]


def draw_reply(rng):
    thought = rng.choice(["", "<think>So 日本 <</think>\n\n"])
    text = (
        thought
        + rng.choice(["", "Let me\u2028see 😁"])
        + "\n".join(map(call, rng.sample(["Oslo", "é\\n"], rng.randint(0, 2))))
    )
    if text and rng.random() < 0.6:
        return text, Finish("stop")
    return text[: rng.randint(0, len(text))] or "a", Finish("length")


@pytest.mark.parametrize("seed", range(25))
def test_streams_have_the_official_types_and_join_to_the_whole_reply(agent, seed):
    rng = random.Random(seed)
    text, finish = draw_reply(rng)
    agent.backend.play(*saying(text, 500, finish))
    chat, response, message = (getattr(agent, name)(tools=TOOLS[name]).json() for name in DIALECTS)
    chat, response, message = ChatCompletion(**chat), Response(**response), Message(**message)

    thought, content, calls, _ = chat_parts(chat)
    assert response.output_text == "".join(block.text for block in message.content if block.type == "text") == content
    assert [item.content[0].text for item in response.output if item.type == "reasoning"] == [thought] * bool(thought)
    assert [block.thinking for block in message.content if block.type == "thinking"] == [thought] * bool(thought)
    assert [item.arguments for item in response.output if item.type == "function_call"] == calls
    assert response.usage.output_tokens == message.usage.output_tokens == len(tokens_of(text))
    if finish.reason == "stop":
        assert [block.input for block in message.content if block.type == "tool_use"] == [*map(json.loads, calls)]

    agent.backend.play(*saying(text, rng.choice([1, 2, 7]), finish))
    chunks = [ChatCompletionChunk(**chunk) for chunk in chunks_of(agent.chat(tools=TOOLS["chat"], stream=True))]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == content

    events = [*map(RESPONSE_EVENT.validate_python, events_of(agent.respond(tools=TOOLS["respond"], stream=True)))]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert without_ids(done) == without_ids(events[-1].response.output) == without_ids(response.output)
    assert (events[-1].type, events[-1].response.usage) == (f"response.{response.status}", response.usage)
    for item in done:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)

    for event in events_of(agent.message(tools=TOOLS["message"], stream=True)):
        MESSAGE_EVENT.validate_python(event)
    with agent.anthropic().messages.stream(
        model="tiny", messages=HELLO, tools=TOOLS["message"], max_tokens=500
    ) as stream:
        joined = stream.get_final_message()
    assert (without_ids(joined.content), joined.usage) == (without_ids(message.content), message.usage)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_figures_of_speculation_and_the_caveats_are_told(agent, dialect):
    agent.backend.play(
        {
            "tokens": tokens_of("a b"),
            "drafted_by": ("lookup",) * 3,
            "accepted": 2,
            "draft_rows": 8,
            "reproducible": False,
            "finish": Finish("stop"),
        }
    )
    tools = json.loads(json.dumps(TOOLS[dialect]).replace('"string"', '"array", "uniqueItems": true'))
    reply = getattr(agent, dialect)(tools=tools).json()
    figures = reply["metrics"]["speculative_decoding"]
    assert figures["by_proposer"] == {"lookup": {"drafted": 3, "accepted": 2}}
    assert (figures["num_steps"], figures["num_draft_rows"], figures["draft_acceptance_rate"]) == (1, 8, 2 / 3)
    assert (reply["reproducible"], reply["unenforced"][0]["keyword"]) == (False, "uniqueItems")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_full_queue_and_a_failure_before_the_first_event_have_their_statuses(agent, dialect, monkeypatch):
    agent.backend.play(Unavailable("Gone."))
    assert getattr(agent, dialect)(stream=True).status_code == 503
    monkeypatch.setattr(agent.backend, "capacity", 0)
    response = getattr(agent, dialect)()
    assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")


@pytest.mark.parametrize("dialect", [*DIALECTS, "complete"])
def test_one_id_stands_in_the_reply_the_header_and_the_engines_request(agent, dialect, monkeypatch):
    def ids(**fields):
        response = getattr(agent, dialect)(**fields)
        return {response.json()["id"], response.headers["x-request-id"], agent.backend.requests[-1].public_id}

    assert len(ids()) == 1
    assert len(ids() | ids()) == 2
    assert ids(request_id="mine") == ids(request_id="mine") == {"mine"}
    monkeypatch.setitem(agent.http.headers, "x-request-id", "not an id")
    assert ids(request_id="mine") == {"mine"}
    monkeypatch.setitem(agent.http.headers, "x-request-id", "%s{0}")
    monkeypatch.setitem(agent.http.headers, "traceparent", "00-a-b-01")
    assert ids(request_id="mine") == {"%s{0}"}
    assert agent.backend.requests[-1].trace_parent == "00-a-b-01"
    assert len({request.id for request in agent.backend.requests}) == len(agent.backend.requests)


def test_a_refusal_has_its_id_in_the_header_and_the_log(agent, caplog):
    with caplog.at_level(logging.WARNING, "forerun"):
        response = agent.chat(model="other")
    assert response.headers["x-request-id"] in caplog.text


@pytest.mark.parametrize("dialect", ["respond", "message"])
@pytest.mark.parametrize("field", [{"n": 2}, {"logprobs": True}, {"guided_regex": "a"}, {"max_completion_tokens": 5}])
def test_a_field_that_only_chat_honours_is_refused_elsewhere(agent, dialect, field):
    assert [refusal_of(getattr(agent, dialect)(**field))["param"]] == [*field]
    assert getattr(agent, dialect)(n=1, logprobs=False).status_code == 200


@pytest.mark.parametrize(
    ("dialect", "limit"), [("chat", "max_tokens"), ("respond", "max_output_tokens"), ("message", "max_tokens")]
)
def test_a_prompt_is_not_truncated_to_nothing_for_a_limit_past_the_context(agent, dialect, limit):
    assert refusal_of(getattr(agent, dialect)(truncate_prompt_tokens=-1, **{limit: 32_000}))["param"] == limit


@pytest.mark.parametrize(("fields", "room"), [({}, 16), ({"max_tokens": 0}, 1), ({"max_tokens": 30}, 30)])
def test_truncation_leaves_room_for_the_limit_that_is_in_force(agent, api_plan, fields, room):
    assert agent.complete([5] * 3000, truncate_prompt_tokens=-1, **fields).status_code == 200
    assert len(agent.backend.requests[-1].prompt) == api_plan.max_model_len - room


def test_the_models_default_limit_gives_way_to_min_tokens(api_plan):
    with serve(replace(api_plan, max_new_tokens=8), ScriptedBackend()) as api:
        assert api.chat(min_tokens=20).status_code == 200
    assert api.backend.requests[-1].stopping.max_tokens == 20


def test_a_bad_word_has_a_bounded_number_of_tokens(agent):
    assert refusal_of(agent.chat(bad_words=["~" * 64, "~" * 65]))["param"] == "bad_words[1]"


def test_prompt_logprobs_do_not_depend_on_how_the_prompt_is_cut_into_steps(agent):
    scores = tuple(Logprobs(-float(rank), ((9, -0.5),), rank) for rank in (2, 3, 4))
    agent.backend.play({"prompt_logprobs": scores[:1]}, {"prompt_logprobs": scores[1:]}, *saying("a"))
    first, *others = agent.complete([4, 5, 6, 7], prompt_logprobs=0).json()["choices"][0]["prompt_logprobs"]
    ranks = [{token: entry["rank"] for token, entry in each.items()} for each in others]
    assert (first, ranks) == (None, [{"5": 2}, {"6": 3}, {"7": 4}])
