"""Tool calls and grammars, on exact tokens."""

import json
from dataclasses import replace

import pytest

from deployments.router.dialects.chat_reader import chat_conversation
from deployments.router.dialects.schemas import replies
from deployments.router.dialects.schemas.chat import ChatFields
from engine.errors import GrammarFailed
from engine.protocol import Finish
from engine.text.chat_format import ChatFormat
from engine.vocabulary import Vocabulary
from engine.worker.turn import failure
from test_support.api import HELLO, ScriptedBackend, chunks_of, refusal_of, saying, serve
from test_support.grammars import Playground, accepts
from test_support.models import CHATML

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks outside", "parameters": PARAMETERS}}
]
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}{{ message.role }}{{ message.tool_call_id }}:{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}{% endfor %};{% endfor %}"
)


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def second_turn(arguments='{"city": "Oslo"}'):
    calls = [{"id": name, "type": "function", "function": {"name": "weather", "arguments": arguments}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"rain {name}"} for name in "ab"]
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.fixture(scope="module")
def native(api_plan):
    with serve(
        replace(api_plan, tokenizer=replace(api_plan.tokenizer, chat_template=TEMPLATE)), ScriptedBackend()
    ) as served:
        yield served


@pytest.mark.parametrize("per_step", [1, 7, 500])
def test_parallel_calls_are_the_same_whole_and_through_the_streaming_helper(native, per_step):
    native.backend.play(*saying(f"Let me see.\n{call('Oslo')}\n{call('日本😁')}", per_step))
    with native.client.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, replies.ChatCompletion.model_validate(native.chat(tools=TOOLS).json())):
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls]
        assert calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "日本😁"})]
        assert len({each.id for each in choice.message.tool_calls}) == 2


def test_arguments_stream_as_deltas_after_the_name(api):
    api.backend.play(*saying(call("Oslo")))
    chunks = chunks_of(api.chat(tools=TOOLS, tool_choice="required", stream=True))
    first, *rest = (each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", []))
    assert first["function"]["name"] == "weather"
    assert len(rest) > 3
    assert all(set(each) == {"index", "function"} and set(each["function"]) == {"arguments"} for each in rest)
    assert api.chat(tools=TOOLS, tool_choice="required").json()["choices"][0]["message"]["content"] is None


def test_a_call_that_is_cut_short_ends_with_length(api):
    api.backend.play(*saying(call("Oslo").split("lo")[0], finish=Finish("length")))
    (choice,) = api.chat(tools=TOOLS, tool_choice="required").json()["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Os'


def test_an_answer_that_calls_nothing_is_plain(native):
    native.backend.play(*saying("It is 5 <"))
    (choice,) = native.chat(tools=TOOLS).json()["choices"]
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": "It is 5 <"}, "stop")


def test_tool_choice_none_hides_the_tools(native):
    native.chat(tools=TOOLS, tool_choice="none")
    assert (native.last_prompt(), native.backend.requests[-1].grammar) == ("user:Hello;", None)


def test_each_way_to_choose_has_its_own_grammar(native):
    ways = [
        {},
        {"tool_choice": "required"},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"response_format": {"type": "json_object"}},
    ]
    native.backend.reset()
    for way in ways:
        assert native.chat(tools=TOOLS, **way).status_code == 200
    assert len({request.grammar.key for request in native.backend.requests}) == len(ways)


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"city":"Oslo"}', '{"city": "Oslo"}'), ("", "{}"), ("{ci", '"{ci"')]
)
def test_a_template_with_tools_gets_earlier_calls_as_objects(native, arguments, shown):
    assert native.chat(second_turn(arguments), tools=TOOLS).status_code == 200
    calls = f"<tool_call>{shown}" * 2
    assert native.last_prompt() == f"[weather]user:Hello;assistant:{calls};toola:rain a;toolb:rain b;"


def test_a_template_without_tools_gets_them_as_text(api):
    assert api.chat(second_turn(), tools=TOOLS, tool_choice="required").status_code == 200
    system, _, assistant, results, _ = api.last_prompt().split("<|im_start|>")[1:]
    assert system.startswith("system")
    assert "Looks outside" in system
    assert assistant == f"assistant\n{call('Oslo')}\n{call('Oslo')}<|im_end|>\n"
    assert results.startswith("user")
    assert results.index("rain a") < results.index("rain b")


def rendered(plan, chat_template, **fields):
    tokenizer = replace(plan.tokenizer, chat_template=chat_template)
    chat_format = ChatFormat(tokenizer, Vocabulary.from_tokenizer(tokenizer), plan.config)
    return chat_format.render(chat_conversation(ChatFields(**fields)))


def test_earlier_calls_reach_a_model_whose_default_template_knows_none(api_plan):
    templates = {"default": CHATML, "tool_use": TEMPLATE}
    assert rendered(api_plan, templates, messages=second_turn(), tools=TOOLS).startswith("[weather]")
    assert call("Oslo") in rendered(api_plan, templates, messages=second_turn(), tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize(
    ("mark", "shown"),
    [("", {"type": ["string", "null"]}), ("json_to_python_type", {"anyOf": [{"type": "string"}, {"type": "null"}]})],
)
def test_a_list_of_types_is_respelled_only_for_a_template_that_would_fail_on_it(api_plan, mark, shown):
    template = "{# " + mark + " <tool_call> #}{{ tools[0].function.parameters.properties.type | tojson }}"
    tool = {"function": {"name": "f", "parameters": {"properties": {"type": {"type": ["string", "null"]}}}}}
    assert json.loads(rendered(api_plan, template, messages=HELLO, tools=[tool])) == shown


def test_auto_works_without_a_template_for_tools(api):
    api.backend.play(*saying(call("Oslo")))
    assert api.chat(tools=TOOLS).json()["choices"][0]["finish_reason"] == "tool_calls"


def test_a_schema_compiles_once_however_it_is_sent(api):
    before = len(api.backend.compilations)
    api.chat(
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": PARAMETERS, "strict": True}}
    )
    api.chat(structured_outputs={"json": json.dumps(PARAMETERS)})
    api.complete(guided_json=PARAMETERS, n=2)
    assert len(api.backend.requests) == 4
    assert len({request.grammar.key for request in api.backend.requests}) == 1
    assert len(api.backend.compilations) == before + 1


TAGS = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize("param", ["response_format", "tools[1].function.parameters"])
def test_only_a_strict_schema_is_refused_and_any_other_reply_names_what_is_not_enforced(api, param):
    def fields(**strict):
        if param == "response_format":
            return {"response_format": {"type": "json_schema", "json_schema": {"schema": TAGS, **strict}}}
        tool = {"type": "function", "function": {"name": "label", "parameters": TAGS, **strict}}
        return {"tools": [*TOOLS, tool], "tool_choice": "required"}

    refusal = refusal_of(api.chat(**fields(strict=True)))
    assert (refusal["param"], "`uniqueItems` at #/properties/tags" in refusal["message"]) == (param, True)
    whole = api.chat(**fields()).json()
    (entry,) = replies.ChatCompletion(**whole).unenforced
    assert (entry.param, entry.keyword, entry.path) == (param, "uniqueItems", "#/properties/tags")
    first, *others = chunks_of(api.chat(**fields(strict=False), stream=True))
    assert first["unenforced"] == whole["unenforced"]
    assert not any("unenforced" in chunk for chunk in others)
    assert "unenforced" not in api.chat(tools=TOOLS, tool_choice="required").json()


def test_json_object_beside_a_schema_asks_for_both(api):
    schema = {"anyOf": [PARAMETERS, {"type": "null"}]}
    assert api.chat(response_format={"type": "json_object"}, guided_json=schema).status_code == 200
    texts, matchers = [b'{"city": "Oslo"}', b"{}", b"null"], Playground().matchers
    assert [accepts(matchers, api.backend.requests[-1].grammar, text) for text in texts] == [True, False, False]


def test_a_grammar_past_its_budget_is_the_clients_fault(api):
    api.backend.play({"finish": failure("r", GrammarFailed("Too dear: stop.")).finish})
    assert refusal_of(api.chat(guided_regex="a+"))["message"] == "Too dear: stop."
