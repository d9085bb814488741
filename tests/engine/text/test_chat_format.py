"""How conversations reach templates, each of which has the habits of some real ones."""

import json
import logging
import re
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
from tokenizers import AddedToken
from transformers.utils.chat_template_utils import render_jinja_template

from engine.config import Config
from engine.errors import RequestError, StartupError
from engine.grammar.parser import Source
from engine.grammar.spec import from_json_schema
from engine.text.chat_format import ChatFormat, ThinkingMarks, check_chat_settings
from engine.text.conversation import Call, Conversation, Message, Tool
from engine.text.events import Content, Thinking
from engine.text.markup import ESCAPE
from engine.text.tools.formats import shown_format
from engine.vocabulary import Vocabulary
from test_support.grammars import compile_grammar
from test_support.models import CHATML, tiny_tokenizer

LISTS = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
TEXTS = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
CALLS = (
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}{{ m.name }}:{{ m.content }}{% for c in m.tool_calls %}"
    "({{ c.id }} {{ c.function.arguments | tojson }}){% endfor %};{% endfor %}"
)
REFUSES = "{% for m in messages if CONDITION %}{{ raise_exception('Not in this order.') }}{% endfor %}"
ALTERNATES = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls and not (m is sameas messages[0] and SYSTEM) %}"
    "{{ raise_exception('Roles must alternate.') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)
HARMONY = "{# <|channel|>analysis<|message|> <|channel|>commentary <|call|> #}"

WEATHER = Tool("weather", {"properties": {"city": {"type": "string"}}}, "Looks outside.")
HELLO = Message("user", "Hello")
ASKED = [Call(name, "weather", {"city": city}) for name, city in (("a", "Oslo"), ("b", "Rome"))]
RESULTS = [Message("tool", "rain", call_id="a"), Message("tool", "sun", call_id="b")]
HISTORY = [HELLO, Message("assistant", calls=ASKED), *RESULTS]
AGENT = [
    *(Message("system", "Rule 1."), Message("system", "Rule 2."), Message("user", "Context."), *HISTORY),
    *(
        Message("system", "Rule 3."),
        Message("user", "Go on."),
        Message("assistant", "Wet."),
        Message("assistant", "Dry."),
    ),
    *(Message("system", "Rule 4."), Message("user", "Thanks.")),
]


def signed(sign, template=LISTS + CALLS):
    return "{# " + sign + " #}" + template


def tokenizer_with(template, special=()):
    backend = tiny_tokenizer()
    backend.add_special_tokens([AddedToken(text) for text in special])
    return SimpleNamespace(
        chat_template=template,
        backend_tokenizer=backend,
        added_tokens_decoder=backend.get_added_tokens_decoder(),
        special_tokens_map={},
        all_special_ids=[],
    )


def chat(template, special=(), **settings):
    tokenizer = tokenizer_with(template, special)
    return ChatFormat(tokenizer, Vocabulary.from_tokenizer(tokenizer), Config("m", **settings))


def render(template, messages, tools=(WEATHER,), **fields):
    return chat(template).render(Conversation(messages, tools, **fields))


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("<tool_call>", "hermes"),
        ("<tool_call><function=f><parameter=p>", "qwen3_xml"),
        ("""ipython {{ '"parameters": ' }}""", "llama3"),
        ("[TOOL_CALLS][", "mistral_list"),
        ("[TOOL_CALLS]f[ARGS]", "mistral"),
        ("<|start_of_role|> <|tool_call|>", "granite"),
        ("<|tool|><|/tool|>", "phi4_mini"),
        ("<|tool_call>call:", "gemma4"),
        (HARMONY, "harmony"),
        *((other, "generic") for other in ("<tool_call>f<arg_key>", '<tool_call><invoke name="f">', CHATML, None)),
    ],
)
def test_the_format_follows_the_chat_template(template, name):
    assert shown_format(template).name == name


def test_a_template_with_calls_gets_them_as_objects_and_each_result_with_its_name():
    history = [*HISTORY[:2], Message("user", "Quick!"), *RESULTS]
    assert render(signed("<tool_call>"), history) == (
        '[weather]user:Hello;assistant:(a {"city": "Oslo"})(b {"city": "Rome"});'
        "toolaweather:rain;toolbweather:sun;user:Quick!;"
    )


@pytest.mark.parametrize("sign", [HARMONY[2:-2], 'ipython "parameters": only supports single tool-calls'])
def test_where_a_turn_holds_one_call_each_is_followed_by_its_result(sign):
    assert render(signed(sign), [*HISTORY[:2], *reversed(RESULTS)]) == (
        '[weather]user:Hello;assistant:(a {"city": "Oslo"});toolaweather:rain;'
        'assistant:(b {"city": "Rome"});toolbweather:sun;'
    )


@pytest.mark.parametrize("sign", [HARMONY[2:-2], "<|tool_call>call: <|channel>thought"])
def test_text_before_a_call_joins_the_thinking_where_it_has_no_place_of_its_own(sign):
    template = signed(sign, LISTS + CALLS + "{{ messages[-1].thinking }}")
    prompt = render(template, [HELLO, Message("assistant", "Wait.", thinking="Hm.", calls=ASKED[:1])])
    assert prompt.endswith('assistant:(a {"city": "Oslo"});Hm.\n\nWait.')


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    prompt = render(signed("[TOOL_CALLS]"), HISTORY)
    ids = re.findall(r"\((\w{9}) ", prompt)
    assert len(set(ids)) == 2
    assert re.findall(r"tool(\w{9})weather", prompt) == ids


def test_a_template_without_tools_gets_everything_as_text(playground):
    prepared = chat(TEXTS).prepare(Conversation(HISTORY, [WEATHER]), None, True)
    system, _, assistant, results, _ = prepared.prompt.split(";")
    assert "Looks outside." in system
    assert playground.accepts(prepared.grammar, assistant.removeprefix("assistant:").encode())
    assert re.findall("Oslo|Rome|rain|sun|user", assistant + results) == ["Oslo", "Rome", "user", "rain", "sun"]


def test_a_template_that_lists_tools_but_ignores_calls_gets_those_as_text():
    assert render(signed("<tool_call>", LISTS + TEXTS), [HELLO, Message("assistant", calls=ASKED[:1]), RESULTS[0]]) == (
        '[weather]user:Hello;assistant:<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>;'
        "user:<tool_response>\nrain\n</tool_response>;"
    )


@pytest.mark.parametrize(("parser", "token"), [("granite", "<|tool_call|>"), ("gemma4", '<|"|>')])
def test_only_the_server_writes_a_formats_special_token_into_the_history(parser, token):
    calls = [Call("a", token, {token: token})]
    history = [HELLO, Message("assistant", token, calls=calls), Message("tool", token, call_id="a")]
    model = chat(TEXTS, [token], tool_call_parser=parser)
    innocent = [HELLO, Message("assistant", calls=[Call("a", "f", {"k": "v"})])]
    prompt = model.render(Conversation(history))
    assert 0 < prompt.count(token) <= model.render(Conversation(innocent)).count(token)
    assert prompt.replace(ESCAPE, "").count(token) > prompt.count(token)


def test_phi_gets_its_tools_in_the_system_message():
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tools and m.tools + '<|/tool|>' }};{% endfor %}"
    system, _, assistant, *results = render(template, HISTORY).split(";")
    assert [each["name"] for each in json.loads(system.removeprefix("system:").removesuffix("<|/tool|>"))] == [
        "weather"
    ]
    assert assistant.startswith('assistant:<|tool_call|>[{"name": "weather"')
    assert results == ["tool:rain", "tool:sun", ""]


def test_of_two_templates_each_gets_what_it_can_render():
    templates = {"default": TEXTS, "tool_use": signed("<tool_call>")}
    assert render(templates, HISTORY).startswith("[weather]user:Hello;assistant:(a")
    assert '<tool_call>\n{"name": "weather"' in render(templates, HISTORY, ())
    assert "Looks outside." in render({"default": TEXTS, "tool_use": "{{ tools[0] }}"}, HISTORY)


@pytest.mark.parametrize(
    "template",
    [
        REFUSES.replace("CONDITION", "m.role == 'system' and m is not sameas messages[0]") + signed("<tool_call>"),
        ALTERNATES.replace("SYSTEM", "false") + TEXTS,
        ALTERNATES.replace("SYSTEM", "m.role == 'system'") + signed("[TOOL_CALLS]"),
        "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}{{ m.content }};{% endfor %}",
    ],
    ids=["one system message", "no system message", "alternating", "drops system messages"],
)
def test_an_agents_order_is_rendered_whole_and_each_turn_extends_the_last(template):
    model = chat(template)
    prompts = [model.render(Conversation(AGENT[:end], [WEATHER])) for end in (4, 7, 8, 9, 12, 13)]
    contents = [message.content for message in AGENT if message.content]
    assert re.findall("|".join(map(re.escape, contents)), prompts[-1]) == contents
    assert all(longer.startswith(shorter[:-1]) for shorter, longer in pairwise(prompts))


def test_an_order_that_the_template_takes_is_left_alone():
    messages = [message for message in AGENT if message not in HISTORY[1:]]
    assert render(TEXTS, messages, ()) == "".join(f"{each.role}:{each.content};" for each in messages)


def test_a_history_that_starts_late_is_rendered():
    first = REFUSES.replace("CONDITION", "m is sameas messages[0] and m.role == 'assistant'")
    orphan = "{% for m in messages %}{{ 1 / 0 if m.role == 'tool' and not loop.previtem.tool_calls }}{% endfor %}"
    prompt = render(first + orphan + signed("<tool_call>"), [Message("assistant", "So."), RESULTS[0]])
    assert prompt == "[weather]user:;assistant:So.;user:<tool_response>\nrain\n</tool_response>;"


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"mode": {"type": ["string", "null"], "enum": ["fast"]}}},
        {"properties": {"mode": {"anyOf": [{"const": "fast"}]}, "other": True}},
        {"properties": ["fast"]},
    ],
)
def test_a_schema_that_the_template_trips_over_is_shown_in_a_plainer_way(schema):
    listing = (
        "{% for t in tools or [] %}{{ t.function.description }}"
        "{% for k, p in t.function.parameters.properties.items() %}"
        "{{ k + ':' + p.type }}{{ p.description }};{% endfor %}{% endfor %}"
    )
    prompt = render(signed("<tool_call>", listing + CALLS), [HELLO], [WEATHER, Tool("odd", schema, strict=False)])
    assert prompt.startswith("Looks outside.city:string;")
    assert "fast" in prompt


def test_the_search_for_the_tool_at_fault_does_not_render_the_requests_variables():
    listing = "{% for t in tools or [] %}{{ t.function.parameters.properties.items() | length }}{% endfor %}"
    tools = [WEATHER._replace(name=name) for name in "abc"] + [Tool("odd", {"properties": ["fast"]})]
    template = signed("<tool_call>", "{{ note }}" + listing + CALLS)
    with mock.patch("engine.text.chat.render_jinja_template", wraps=render_jinja_template) as renders:
        assert "Mind the gap" in render(template, [HELLO], tools, variables={"note": "Mind the gap."})
    assert sum("note" in call.kwargs for call in renders.call_args_list) == 2


def test_a_name_that_every_result_would_repeat_is_limited():
    def history(length):
        return [HELLO, Message("assistant", calls=[Call("a", "f" * length, {})]), RESULTS[0]]

    assert "f" * 1024 in render(signed("<tool_call>"), history(1024))
    with pytest.raises(RequestError, match="more than 1024 characters"):
        render(signed("<tool_call>"), history(1025))


def test_a_list_of_types_is_respelled_for_the_macro_that_would_recurse_on_it():
    template = signed("json_to_python_type <tool_call>", "{{ tools[0].function.parameters.properties.type | tojson }}")
    tool = Tool("f", {"properties": {"type": {"type": ["string", "null"]}}})
    assert json.loads(render(template, [HELLO], [tool])) == {"anyOf": [{"type": "string"}, {"type": "null"}]}


def test_a_call_that_was_cut_short_is_an_object_for_a_template_that_needs_one():
    history = [HELLO, Message("assistant", calls=[Call("a", "weather", '{"ci')])]
    assert '(a {"arguments": "{\\"ci"})' in render(signed("<tool_call><function=<parameter="), history)


@pytest.mark.parametrize(
    ("switch", "effort", "field"),
    [("enable_thinking", "reasoning_effort", "reasoning_content"), ("thinking", "thinking_effort", "thinking")],
)
def test_thinking_goes_to_the_template_under_its_own_names(switch, effort, field):
    template = f"{{{{ {switch} }}}} {{{{ {effort} }}}} {{{{ messages[-1].{field} }}}}"
    assert render(template, [Message("assistant", thinking="Hm")], (), thinking=True, effort="low") == "True low Hm"


def test_a_request_wins_over_the_default_variables():
    model = chat(
        "{{ enable_thinking }} {{ a }} {{ b }}", default_chat_template_kwargs={"enable_thinking": False, "a": 1}
    )
    assert model.render(Conversation([HELLO], variables={"b": 2})) == "False 1 2"
    assert model.render(Conversation([HELLO], thinking=True, variables={"a": 3})) == "True 3 "


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (TEXTS + "{{ '<think>\\n' }}", ";<think>\n\n</think>\n\n"),
        (TEXTS + "{{ '<think></think>' if enable_thinking is false }}", ";<think></think>"),
        (signed("[THINK]", TEXTS), ";[THINK][/THINK]"),
        (HARMONY + TEXTS, ";<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_thinking_can_be_declined_whatever_the_template(playground, template, ending):
    model, answer = chat(template), from_json_schema({"type": "null"}, "format")
    prepared = model.prepare(Conversation([HELLO], thinking=False), answer, True)
    assert prepared.prompt == "user:Hello" + ending
    assert prepared.marks is None
    assert playground.walks(prepared.grammar, count=3) == ["null"] * 3
    assert prepared.new_parser().feed("null", True) == [Content("null")]
    assert model.prepare(Conversation([HELLO]), answer, True).marks


def test_thinking_cannot_be_both_off_and_on():
    with pytest.raises(RequestError, match="`enable_thinking` turns it on"):
        render(signed("<think>"), [HELLO], thinking=False, variables={"enable_thinking": True})


@pytest.mark.parametrize(
    ("sign", "said"),
    [
        ("<|channel>thought", "<|channel>thought\nHm<channel|>Hi"),
        ("[THINK]", "[THINK]Hm[/THINK]Hi"),
        ("<think></think> <response></response>", "<think>Hm</think><response>Hi</response>"),
        (HARMONY[2:-2], "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Hi"),
    ],
)
def test_each_format_of_thinking_is_split_off(sign, said):
    parser = chat(signed(sign)).prepare(Conversation([HELLO]), None, True).new_parser()
    events = [event for character in said for event in parser.feed(character, False)]
    assert events == [Thinking("H"), Thinking("m"), Content("H"), Content("i")]


def test_the_parser_is_shown_every_special_token_that_the_grammar_allows():
    special = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|turn>"]
    tokenizer = tokenizer_with(signed("<|tool_call>call: <|channel>thought"), special)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    prepared = ChatFormat(tokenizer, vocabulary, Config("m")).prepare(Conversation([HELLO], [WEATHER]), None, True)
    allowed = Source.load(compile_grammar(prepared.grammar, vocabulary).serialized).named_tokens
    assert sorted(prepared.shown_tokens) == allowed == vocabulary.encode("".join(special[:-1]))


@pytest.mark.parametrize("skip_special", [True, False])
def test_a_stray_special_tag_is_left_out_with_the_other_special_tokens(skip_special):
    prepared = chat(signed("<think>"), ["<think>", "</think>"]).prepare(Conversation([HELLO]), None, skip_special)
    events = prepared.new_parser().feed("<think>a<think></think>b</think><", True)
    assert [event.text for event in events] == (["a", "b<"] if skip_special else ["a<think>", "b</think><"])


def test_the_flags_override_the_template(playground):
    model = chat(signed("<tool_call>"), tool_call_parser="llama3_json", reasoning_parser="seed_oss")
    prepared = model.prepare(Conversation(HISTORY, [WEATHER], "required"), None, True)
    call = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    assert f"assistant:{call}" in prepared.prompt
    assert playground.accepts(prepared.grammar, call.encode())
    assert prepared.marks == ThinkingMarks("<seed:think>", "</seed:think>", False)
    assert chat(signed("[TOOL_CALLS]"), tool_call_parser="mistral").for_tools.format.name == "mistral_list"


def test_an_unknown_tool_parser_is_a_warning_and_an_unknown_reasoning_parser_stops_the_start(caplog):
    tokenizer, config = tokenizer_with(signed("<tool_call> <think>")), Config("m", tool_call_parser="jamba")
    with caplog.at_level(logging.INFO, "forerun.text"):
        check_chat_settings(config, tokenizer)
    warning, chosen = caplog.messages
    assert "'jamba'" in warning
    assert re.search("hermes.*think", chosen)
    with pytest.raises(StartupError, match=r"'qwen4' is unknown.*qwen3"):
        check_chat_settings(replace(config, reasoning_parser="qwen4"), tokenizer)
    with pytest.raises(StartupError, match="cannot set messages"):
        check_chat_settings(replace(config, default_chat_template_kwargs={"messages": []}), tokenizer)
