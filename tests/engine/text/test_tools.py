import json
import random

import jsonschema
import pytest

from engine.errors import RequestError
from engine.grammar.spec import any_json_object, from_json_schema
from engine.text.tools import Arguments, CallStart, Named, Tool, ToolCallParser, pick_format, tools_grammar
from engine.text.tools.formats import GENERIC, HERMES, LLAMA3
from test_support.grammars import Playground
from test_support.models import CHATML

SAY = {"$defs": {"t": {"type": "string"}}, "properties": {"text": {"$ref": "#/$defs/t"}}, "required": ["text"]}
TOOLS = [Tool("say", SAY, "Says something."), Tool("say_nothing")]
TRICKY = json.dumps({"text": '}\n</tool_call><tool_call> \\"} {'})
CALLS = [("say", TRICKY), ("say_nothing", "{}")]
LLAMA_TEMPLATE = """Environment: ipython {{ '{"name": "' + call.name + '", ' }}{{ '"parameters": ' }}"""

both_formats = pytest.mark.parametrize("format", [HERMES, LLAMA3], ids=lambda format: format.name)


@pytest.fixture(scope="module")
def playground():
    return Playground()


def parse_pieces(format, pieces, has_answer):
    parser = ToolCallParser(format, TOOLS, has_answer)
    content, calls = "", []
    for event in [*(event for piece in pieces for event in parser.feed(piece)), *parser.finish()]:
        if isinstance(event, CallStart):
            assert event.index == len(calls)
            calls.append((event.name, ""))
        elif isinstance(event, Arguments):
            calls[event.index] = calls[event.index][0], calls[event.index][1] + event.text
        else:
            content += event.text
    return content, calls


def parse(format, text, has_answer=False):
    """The content and the calls, which must be the same however the text is cut."""
    whole = parse_pieces(format, [text], has_answer)
    assert parse_pieces(format, text, has_answer) == whole
    rng = random.Random(0)
    for _ in range(10):
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=4)), len(text)]
        assert parse_pieces(format, map(text.__getitem__, map(slice, cuts, cuts[1:])), has_answer) == whole
    return whole


def test_the_format_follows_the_chat_template():
    assert pick_format("{% if tools %}<tool_call>{% endif %}") == HERMES
    assert pick_format(LLAMA_TEMPLATE) == LLAMA3
    assert pick_format(LLAMA_TEMPLATE + "This model only supports single tool-calls at once!").separator is None
    for arguments_as_xml in ("<function=f>", "f<arg_key>", '<invoke name="f">'):
        assert pick_format(f"<tool_call>{arguments_as_xml}") == GENERIC
    assert pick_format(CHATML) == pick_format(None) == GENERIC


@both_formats
def test_calls_are_read_back_whatever_their_strings_hold(playground, format):
    text = format.lead + format.describe_calls(CALLS)
    assert playground.accepts(tools_grammar(format, TOOLS, "auto", True, None), text.encode())
    assert parse(format, text) == ("", CALLS)


def test_text_may_come_before_a_tagged_call(playground):
    text = "Let me <see>.\n\n" + HERMES.describe_calls(CALLS)
    assert playground.accepts(tools_grammar(HERMES, TOOLS, "auto", True, None), text.encode())
    assert not playground.accepts(tools_grammar(HERMES, TOOLS, "required", True, None), text.encode())
    assert parse(HERMES, text) == ("Let me <see>.", CALLS)


@both_formats
@pytest.mark.parametrize("text", ["", "Hello \n", "a <tool_call", '{"name"', '{"age": 3}', "<|python"])
def test_text_that_only_looks_like_a_call_is_content(playground, format, text):
    assert playground.accepts(tools_grammar(format, TOOLS, "auto", True, None), text.encode())
    assert parse(format, text) == (text, [])


@both_formats
def test_a_reply_cut_short_keeps_the_arguments_so_far(format):
    text = format.describe_calls(CALLS[:1])
    for end in range(len(format.trigger), len(text)):
        arguments = text[len(format.head("say")) : end][: len(TRICKY)]
        assert parse(format, text[:end]) == ("", [("say", arguments)] if end >= len(format.head("say")) else [])


@both_formats
@pytest.mark.parametrize("call", [("say", "{}"), ("say", '{"text": 1}'), ("say_nothing", "[]"), ("shout", "{}")])
def test_a_call_once_begun_is_held_to_its_schema(playground, format, call):
    for answer in (None, any_json_object("response_format")):
        spec = tools_grammar(format, TOOLS, "auto", True, answer)
        assert not playground.accepts(spec, format.describe_calls([call]).encode())


@pytest.mark.parametrize("format", [GENERIC, LLAMA3], ids=lambda format: format.name)
@pytest.mark.parametrize(("choice", "parallel"), [("required", True), ("required", False), (Named("say"), True)])
def test_a_forced_call_is_always_made_and_valid(playground, format, choice, parallel):
    replies = [parse(format, text) for text in playground.walks(tools_grammar(format, TOOLS, choice, parallel, None))]
    assert {content for content, _ in replies} == {""}
    assert min(len(calls) for _, calls in replies) == 1
    assert any(len(calls) > 1 for _, calls in replies) == (parallel and choice == "required")
    for name, arguments in (call for _, calls in replies for call in calls):
        assert name == "say" or choice == "required"
        jsonschema.validate(json.loads(arguments), SAY if name == "say" else {"const": {}})


@both_formats
def test_with_a_response_format_the_reply_is_calls_or_the_answer(playground, format):
    answer = from_json_schema({"properties": {"name": {"type": "string"}}, "required": ["name"]}, "response_format")
    spec = tools_grammar(format, TOOLS, "auto", True, answer)
    assert not playground.accepts(spec, b"Hello")
    for text in ('{"name": "say"}', '{"name": "<tool_call>"}'):
        assert playground.accepts(spec, text.encode())
        assert parse(format, text, has_answer=True) == (text, [])
    assert playground.accepts(spec, format.describe_calls(CALLS).encode())
    assert parse(format, format.describe_calls(CALLS), has_answer=True) == ("", CALLS)


@pytest.mark.parametrize(
    ("format", "tools", "choice", "answer", "param"),
    [
        (HERMES, [], "required", None, "tools"),
        (HERMES, [Tool("a"), Tool("a")], "auto", None, "tools"),
        (HERMES, TOOLS, Named("shout"), None, "tool_choice"),
        (GENERIC, TOOLS, "auto", None, "tool_choice"),
        (HERMES, [Tool("a"), Tool("b", {"contains": {}})], "auto", None, "tools[1].function.parameters"),
        (HERMES, [Tool("a", {"type": "string"})], "auto", None, "tools[0].function.parameters"),
        (HERMES, TOOLS, "auto", from_json_schema({"contains": {}}, "response_format"), "response_format"),
    ],
)
def test_a_refusal_blames_the_field_at_fault(playground, format, tools, choice, answer, param):
    with pytest.raises(RequestError) as refusal:
        playground.compile(tools_grammar(format, tools, choice, True, answer))
    assert refusal.value.param == param
