"""/v1/responses, beyond what it shares with the other dialects."""

import json
import logging

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from deployments.router.backend import Unavailable
from deployments.router.http.validation import Validator
from engine.protocol import Finish
from test_support.api import HELLO, events_of, refusal_of, saying

PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "(\\+.*\n)+"},
}
GOALS = {
    "type": "namespace",
    "name": "goals",
    "description": "About goals",
    "tools": [{"type": "function", "name": "get"}, PATCH],
}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_custom_and_namespaced_calls_come_back_as_they_were_declared_and_can_be_sent_again(agent):
    said = [call("patch", {"input": '+"é"\n'}), call("goals__get", {}), call("goals__patch", {"input": "+\n"})]
    agent.backend.play(*saying("\n".join(said), 3))
    for event in events_of(agent.respond(tools=[PATCH, GOALS], stream=True)):
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    with agent.client.responses.stream(model="tiny", input=HELLO, tools=[PATCH, GOALS]) as stream:
        output = stream.get_final_response().output
    assert [(item.type, item.namespace, item.name) for item in output] == [
        ("custom_tool_call", None, "patch"),
        ("function_call", "goals", "get"),
        ("custom_tool_call", "goals", "patch"),
    ]
    assert output[0].input == '+"é"\n'
    result = {"type": "custom_tool_call_output", "call_id": output[0].call_id, "output": "done"}
    agent.client.responses.create(model="tiny", input=[*HELLO, *output, result], tools=[PATCH, GOALS])
    prompt = agent.last_prompt()
    assert "About goals" in prompt
    assert '{"name": "goals__patch", "arguments": {"input": "+\\n"}}</tool_call>;tool' in prompt


def test_a_hosted_tool_is_left_out_with_a_log_line(agent, caplog):
    agent.app.state.validator = Validator()  # the last one may be keeping quiet
    with caplog.at_level(logging.WARNING, "forerun"):
        reply = agent.respond(tools=[{"type": "web_search", "external_web_access": False}]).json()
    assert (reply["tools"], agent.backend.requests[-1].grammar) == ([], None)
    assert "the hosted tool web_search" in caplog.text


def test_allowed_tools_and_tools_from_the_input_decide_what_the_model_is_told(agent):
    more = {"type": "additional_tools", "role": "developer", "tools": [GOALS]}
    allowed = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "namespace": "goals", "name": "get"}],
    }
    assert agent.respond([more, *HELLO], tools=[PATCH], tool_choice=allowed).status_code == 200
    assert ("goals__get" in agent.last_prompt(), "patch" in agent.last_prompt()) == (True, False)


def test_a_limit_past_the_context_is_lowered_and_the_reply_tells_it(agent, api_plan):
    agent.backend.play(*saying("a", finish=Finish("length")))
    reply = agent.respond(max_output_tokens=10**6).json()
    assert reply["max_output_tokens"] == api_plan.max_model_len - reply["usage"]["input_tokens"]
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "'item_reference'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "input_image",
        ),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id", "required"),
        ({"input": [{"type": "reasoning"}]}, "input", "no message"),
        ({"input": [5]}, "input[0]", "object"),
        ({"input": "~" * 2100}, "input", "maximum context length"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0].name", "required"),
        (
            {"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar"}}]},
            "tools[0].format.syntax",
            "grammar",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "needs a function"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "json_schema"),
        ({"max_tokens": 5}, "max_tokens", "not support"),
        ({"metadata": dict.fromkeys(map(str, range(17)), 0)}, "metadata", "17 entries"),
        ({"metadata": {"a": "b" * (2 << 20)}}, "metadata", "2 MiB"),
        ({"tools": [PATCH | {"description": "b" * (2 << 20)}], "tool_choice": "none"}, "tools", "2 MiB"),
        ({"background": True}, "background", "not support"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ],
)
def test_a_bad_request_names_its_field(agent, fields, param, words):
    error = refusal_of(agent.respond(**fields))
    assert (error["param"], words in error["message"]) == (param, True), error


def test_a_stream_that_breaks_off_ends_as_failed_and_the_client_raises(agent):
    agent.backend.play({"tokens": (40,)}, Unavailable("Gone."))
    *_, error, failed = map(TypeAdapter(ResponseStreamEvent).validate_python, events_of(agent.respond(stream=True)))
    assert (error.message, failed.response.status, failed.response.error.message) == ("Gone.", "failed", "Gone.")
    with pytest.raises(openai.APIError, match="Gone"):
        list(agent.client.responses.create(model="tiny", input="Hello", stream=True))
