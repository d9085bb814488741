"""/v1/messages, beyond what it shares with the other dialects."""

import re
from dataclasses import replace

import anthropic
import pytest
from anthropic.types import ErrorResponse

from deployments.router.backend import Unavailable
from deployments.settings.api_keys import read_api_keys
from engine.protocol import Finish
from test_support.api import HELLO, ScriptedBackend, events_of, saying, serve

ASKED = {"model": "tiny", "max_tokens": 100}


def tool(name):
    return {"name": name, "input_schema": {"type": "object"}}


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def test_the_key_comes_as_x_api_key(api_plan):
    config = replace(api_plan.config, api_key=read_api_keys("secret", "--api-key"))
    with serve(replace(api_plan, config=config), ScriptedBackend()) as api:
        assert api.anthropic("secret").messages.create(messages=HELLO, **ASKED).content[0].text == "Hello"
        with pytest.raises(anthropic.AuthenticationError) as caught:
            api.anthropic("wrong").messages.create(messages=HELLO, **ASKED)
    error = ErrorResponse(**caught.value.body)
    assert (error.error.type, error.request_id) == ("authentication_error", caught.value.request_id)


def test_tokens_are_counted_as_they_are_used_and_cached_ones_stand_apart(agent):
    agent.backend.play({"tokens": (40,), "cached_tokens": 4, "finish": Finish("stop")})
    client, fields = agent.anthropic(), {"messages": HELLO, "system": "Be brief", "tools": [tool("look")]}
    usage = client.messages.create(**fields, **ASKED).usage
    counted = client.messages.count_tokens(model="tiny", **fields).input_tokens
    assert (usage.input_tokens + 4, usage.cache_read_input_tokens) == (counted, 4)
    assert counted == len(agent.backend.requests[-1].prompt)


@pytest.mark.parametrize(
    ("finish", "max_tokens", "reason", "sequence"),
    [
        (Finish("stop"), 9, "end_turn", None),
        (Finish("stop", stop=5), 9, "end_turn", None),
        (Finish("stop", stop="END"), 9, "stop_sequence", "END"),
        (Finish("length"), 9, "max_tokens", None),
        (Finish("length"), 32_000, "model_context_window_exceeded", None),
    ],
)
def test_each_end_has_its_reason(agent, finish, max_tokens, reason, sequence):
    agent.backend.play(*saying("a", finish=finish))
    reply = agent.message(max_tokens=max_tokens).json()
    assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)


def test_omitted_thinking_still_reaches_the_next_turn(agent):
    agent.backend.play(*saying("<think>日本</think>\n\nHi"))
    client = agent.anthropic()
    with client.messages.stream(messages=HELLO, thinking={"type": "adaptive", "display": "omitted"}, **ASKED) as stream:
        content = stream.get_final_message().content
    assert content[0].thinking == ""
    client.messages.create(messages=[*HELLO, {"role": "assistant", "content": content}, *HELLO], **ASKED)
    assert "assistant:<think>日本</think>Hi;" in agent.last_prompt()


def test_thinking_is_switched_and_bounded(agent):
    agent.message(thinking={"type": "disabled"})
    assert agent.last_prompt().endswith("<think></think>")
    agent.message(thinking={"type": "enabled", "budget_tokens": 7})
    assert agent.backend.requests[-1].thinking_budget.tokens == 7


def test_a_last_turn_of_the_assistant_is_carried_on(agent):
    agent.message([*HELLO, {"role": "assistant", "content": "The cat"}])
    assert agent.last_prompt().endswith("assistant:The cat")


def test_tools_may_come_and_go_within_the_conversation(agent):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("new")}},
    ]
    tools = [tool("old"), tool("kept"), {"type": "web_search_20250305", "name": "web_search"}]
    assert agent.message([*HELLO, {"role": "system", "content": changes}], tools=tools).status_code == 200
    assert re.findall(r'"name": "(\w+)"', agent.last_prompt()) == ["kept", "new"]


def test_a_tool_that_is_defined_again_keeps_its_place(agent):
    again = {"type": "tool_definition", "definition": tool("first") | {"description": "Newer"}}
    turn = {"role": "system", "content": [{"type": "tool_addition", "tool": again}] * 2}
    assert agent.message([*HELLO, turn], tools=[tool("first"), tool("last")]).status_code == 200
    assert re.findall("first|Newer|last", agent.last_prompt()) == ["first", "Newer", "last"]


def test_a_stream_is_not_silent_during_omitted_thinking(agent):
    agent.backend.play(*saying("<think>the cat sat</think>\n\nHi"))
    events = events_of(agent.message(thinking={"type": "adaptive", "display": "omitted"}, stream=True))
    assert [event.get("delta") for event in events].count({"type": "thinking_delta", "thinking": ""}) >= 3


def test_a_number_that_no_float_holds_does_not_fail_the_reply(agent):
    agent.backend.play(*saying('<tool_call>\n{"name": "f", "arguments": {"a": [1e999], "b": 2.5}}\n</tool_call>'))
    assert agent.message(tools=[tool("f")]).json()["content"][0]["input"] == {"a": ["Infinity"], "b": 2.5}


def test_a_failed_result_says_so(agent):
    agent.message(
        user({"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [{"type": "text", "text": "no"}]})
    )
    assert "toola:Error: no;" in agent.last_prompt()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": user({"type": "image", "source": {}})}, r"^messages\[0\].content\[0\].type: .* not 'image'"),
        ({"messages": user({"type": "text", "text": 5})}, r"^messages\[0\].content\[0\].text: "),
        ({"messages": user({"type": "tool_use", "id": "a", "name": "b", "input": {}})}, "needs the role assistant"),
        ({"messages": user()}, "holds no text"),
        ({"messages": user({"type": "text", "text": "~" * 2100})}, r"^prompt is too long: \d+ tokens > 2048"),
        ({"messages": user({"type": "text", "text": "~" * 99_000})}, r"^prompt is too long: \d+ tokens > 2048"),
        ({"tools": [{"name": "a"}]}, r"^tools\[0\].input_schema: "),
        ({"tool_choice": {"type": "any"}}, "needs a tool"),
        ({"tool_choice": {"type": "tool"}}, "^tool_choice.name: "),
        ({"messages": user(*[{"type": "tool_result", "tool_use_id": ""}] * 32_769)}, "the limit is 32768"),
        ({"mcp_servers": [{}]}, "^mcp_servers: "),
    ],
)
def test_a_bad_request_is_told_in_anthropics_shape(agent, fields, words):
    response = agent.message(**fields)
    error = ErrorResponse(**response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert re.search(words, error.message), error.message


def test_a_stream_that_breaks_off_makes_the_client_raise(agent):
    agent.backend.play({"tokens": (40,)}, Unavailable("Gone."))
    with pytest.raises(anthropic.APIStatusError, match="Gone"):
        list(agent.anthropic().messages.create(messages=HELLO, stream=True, **ASKED))
