"""The grammar and the parser of every format agree, in both directions. jsonschema judges the calls."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from engine.errors import RequestError
from engine.grammar.parser import Parser as Reader
from engine.grammar.parser import Source
from engine.grammar.schema.layout import LAYOUTS, PARAMETER_END
from engine.grammar.spec import from_choice, from_ebnf, from_json_schema, from_regex
from engine.text import thinking
from engine.text.conversation import Call, Named, Tool
from engine.text.events import Arguments, CallStart, Content, Thinking
from engine.text.reply import Reply
from engine.text.reply_grammar import reply_grammar
from engine.text.reply_parser import Parser
from engine.text.thinking import THINK, Stage
from engine.text.tools import formats
from engine.text.tools.formats import GEMMA4, GENERIC, HARMONY, HERMES, ID, LLAMA3, QWEN_XML, named
from engine.text.tools.types import parameter_types

FIND = {
    "$defs": {"text": {"type": "string"}},
    "properties": {
        "query": {"$ref": "#/$defs/text"},
        "limit": {"type": "integer", "minimum": 2},
        "near": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}, {"type": "integer", "maximum": 5}]},
        "exact": {"type": "boolean"},
        "a:b": {"enum": ["x", 1.5, [1, "y"], {"k": None}]},
        "any": {},
        "filter": {
            "type": "object",
            "properties": {"tags": {"type": "array", "items": {"type": "string"}}, "k": {"type": "number"}},
            "required": ["k"],
            "additionalProperties": {"type": "boolean"},
        },
    },
    "required": ["query", "limit"],
}
TOOLS = [Tool("find", FIND), Tool("find_none")]
TRICKY = '}\n</tool_call><tool_call> \\"} {</parameter> <think>\n'
VALUES = {
    "query": [TRICKY, "", "12", "null", "[x", "日本 😀"],
    "limit": [2, 30],
    "near": [None, "nul", "1.5", -3, "a b"],
    "exact": [True, False],
    "a:b": ["x", 1.5, [1, "y"], {"k": None}],
    "any": ["word", 7, None, {"a": [True]}, []],
    "filter": [{"k": -1.5e-07, "tags": ["a", TRICKY]}, {"z": True, "tags": [], "k": 0}],
}
CALLS = [Call("", "find", {"limit": 2, "query": TRICKY}), Call("", "find_none", {})]
ROWS = [row for row in formats.FORMATS if row != GENERIC]
THOUGHTS = {"harmony": thinking.HARMONY, "gemma4": thinking.GEMMA4, "mistral": thinking.MISTRAL}

each_format = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


def reply_in(row, tools=TOOLS, **fields):
    thoughts = THOUGHTS.get(row.name, THINK)
    return Reply(row, tools, **{"thinking": thoughts, "stage": Stage.BEFORE, "markup": thoughts.reserved} | fields)


def answered(reply, text):
    return "".join(reply.answer_headers[:1]) + text


def start_of(playground, reply):
    source = Source.load(playground.compile(reply_grammar(reply)).serialized)
    return Reader.load(playground.matchers.tokens, source.lark, source.budget)


def takes(start, text):
    reader = start.copy()
    return reader.consume_bytes(text.encode()) == len(text.encode()) and reader.complete


def joined(reply, pieces, last):
    parser, parts = Parser(reply), {Thinking: "", Content: ""}
    calls = []
    events = [event for piece in pieces for event in parser.feed(piece, False)] + parser.feed("", last)
    for before, event in zip([None, *events], events, strict=False):
        if isinstance(event, CallStart):
            assert event.index == len(calls)
            calls.append([event.name, ""])
            continue
        assert event.text
        if isinstance(event, Arguments):
            assert before.index == event.index
            calls[event.index][1] += event.text
        else:
            parts[type(event)] += event.text
    return parts[Thinking], parts[Content], calls


def parse(reply, text, last=True):
    """The thinking, the content and the calls, which must be the same however the text is cut."""
    whole, rng = joined(reply, [text], last), random.Random(0)
    assert joined(reply, text, last) == whole
    for _ in range(3):
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=4)), len(text)]
        assert joined(reply, map(text.__getitem__, map(slice, cuts, cuts[1:])), last) == whole
    return whole


def calls_in(reply, text):
    return [Call("", name, json.loads(arguments)) for name, arguments in parse(reply, text)[2]]


def walk(start, text, fragments, closers, rng):
    """A text that the grammar accepts, of fragments where they fit and else of single bytes; None if it grows long."""
    reader = start.copy()
    assert reader.consume_bytes(text.encode()) == len(text.encode())
    while len(text) < 900:
        if reader.complete and (rng.random() < 0.3 or len(text) > 200):
            return text
        for fragment in rng.sample(closers, len(closers)) * (len(text) > 200) + rng.sample(fragments, 25):
            if (taken := reader.consume_bytes(fragment.encode())) == len(fragment.encode()):
                break
            reader.rollback(taken)
        else:
            legal = reader.allowed()[1]
            assert legal or reader.complete, text
            if not (options := [chr(byte) for byte in range(128) if legal >> byte & 1]):
                return text if reader.complete else None
            fragment = rng.choice(options)
            assert reader.consume_bytes(fragment.encode())
        text += fragment
    return None


@each_format
@pytest.mark.parametrize(
    "fields",
    [{}, {"choice": "required", "stage": Stage.THINKING}, {"answer": from_regex("(?s).*", "regex")}],
    ids=["auto", "required", "regex"],
)
def test_any_text_that_the_grammar_accepts_parses_to_valid_calls(playground, row, fields):
    reply, rng, layout = reply_in(row, **fields), random.Random(row.name), LAYOUTS[row.layout]
    fragments = [*reply.call_starts[:12], *row.texts, *row.triggers, *reply.thinking.tags * 2, layout.closing]
    fragments += ["".join(layout.key(name)) for name in VALUES] + [PARAMETER_END + "\n", layout.quote] * 4
    fragments += ["\n", "\n\n", "é", "\\n", "3", "1", "None", "True", "null", "]", "}", "{", "[", "<", layout.comma]
    start, seen = start_of(playground, reply), 0
    in_call = reply.thinking.closing * (reply.stage is Stage.THINKING) + row.openings[0] + named(row.heads[0], "find")
    closers = [
        "]",
        layout.closing,
        "}",
        '"',
        layout.quote or PARAMETER_END + "\n",
        reply.thinking.closing,
        *row.tails[:1],
    ]
    closers.append("".join((layout if layout.quote else LAYOUTS["json"]).key("k")))
    fragments, closers = (list(filter(None, texts)) for texts in (fragments, closers))
    for text in filter(None, (walk(start, first, fragments, closers, rng) for first in ["", in_call] * 10)):
        _, content, calls = parse(reply, text)
        assert reply.choice == "auto" or (calls and not content), text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), FIND if name == "find" else {"const": {}})
            keys = [key for key, _ in json.loads(arguments, object_pairs_hook=list)]
            assert len(keys) == len(set(keys)), text
        seen += len(calls)
    assert seen >= 5


@each_format
def test_valid_arguments_can_be_written_in_any_order_and_are_read_back(playground, row):
    reply, rng = reply_in(row), random.Random(0)
    start = start_of(playground, reply)
    for _ in range(25):
        names = ["query", "limit", *rng.sample(list(VALUES)[2:], rng.randint(0, 5))]
        call = Call("", "find", {name: rng.choice(VALUES[name]) for name in rng.sample(names, len(names))})
        calls = [call, CALLS[1], call] if row.separators else [call]
        assert takes(start, row.write(calls)), call
        assert calls_in(reply, row.write(calls)) == calls


@each_format
def test_every_spelling_is_a_call(playground, row):
    reply = reply_in(row)
    start, plain = start_of(playground, reply), row.write(CALLS[:1])
    for field in ("openings", "heads", "tails", "closings"):
        for spelling in getattr(row, field):
            text = replace(row, **{field: (spelling,)}).write(CALLS[:1]).replace(ID, "a1B2c3D4e")
            assert takes(start, text + row.ending), text
            assert parse(reply, text + row.ending) == parse(reply, plain)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"on": true, "s": "a"}}\n</tool_call>'),
        (
            QWEN_XML,
            "<tool_call>\n<function=f>\n<parameter=on>\nTrue\n</parameter>\n<parameter=s>\na\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
        (LLAMA3, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"s": "a", "on": true}}'),
        (LLAMA3, '<function=f>{"s": "a", "on": true}</function>'),
        (formats.MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "a", "on": true}'),
        (formats.MISTRAL_LIST, '[TOOL_CALLS][{"name": "f", "arguments": {"s": "a", "on": true}, "id": "123456789"}]'),
        (formats.GRANITE3, '<|tool_call|>[{"name": "f", "arguments": {"s": "a", "on": true}}]'),
        (formats.PHI4_MINI, '<|tool_call|>[{"name": "f", "arguments": {"s": "a", "on": true}}]<|/tool_call|>'),
        (GEMMA4, '<|tool_call>call:f{on:true,s:<|"|>a<|"|>}<tool_call|><|tool_response>'),
        (HARMONY, '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "a", "on": true}<|call|>'),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_call_as_the_model_writes_it(playground, row, text):
    reply = reply_in(row, [Tool("f", {"properties": {"s": {"type": "string"}, "on": {"type": "boolean"}}})])
    assert takes(start_of(playground, reply), text)
    assert calls_in(reply, text) == [Call("", "f", {"s": "a", "on": True})]


@each_format
def test_a_call_once_begun_is_held_to_its_schema(playground, row):
    wrong = [{}, {"query": "a"}, {"query": "a", "limit": 1}, {"query": "a", "limit": 2, "other": 1}]
    twice = row.write([Call("", "find", {"query": "a", "limit": 2, "LIMIT": 2})]).replace("LIMIT", "limit")
    for answer in (None, from_json_schema({"type": "object"}, "response_format"), from_regex("(?s).*", "regex")):
        start = start_of(playground, reply_in(row, answer=answer))
        assert takes(start, row.write(CALLS[:1]))
        for text in (*(row.write([Call("", "find", each)]) for each in wrong), twice):
            assert not takes(start, text), text
    assert not takes(start_of(playground, reply_in(row)), row.write([Call("", "shout", {})]))


@each_format
def test_the_choice_limits_the_calls(playground, row):
    texts = [answered(reply_in(row), "Hello"), row.write(CALLS[:1]), row.write(CALLS[1:]), row.write(CALLS[:1] * 2)]

    def taken(**fields):
        start = start_of(playground, reply_in(row, **fields))
        return [takes(start, text) for text in texts]

    assert taken() == [True, True, True, bool(row.separators)]
    assert taken(choice="required", parallel=False) == [False, True, True, False]
    assert taken(choice=Named("find")) == [False, True, False, False]


@pytest.mark.parametrize("row", [row for row in ROWS if row.separators], ids=lambda row: row.name)
@pytest.mark.parametrize("tools", [TOOLS[:1], TOOLS])
def test_thinking_may_come_before_between_and_after_calls(playground, row, tools):
    reply, call = reply_in(row, tools), row.write(CALLS[:1]).replace("<think>", "")
    opening, closing, gap = reply.thinking.opening, reply.thinking.closing, reply.thinking.gap
    text = f"{opening}a{call}{closing}{gap}{call}\n{opening}b{closing}\n\n{call}{opening}c{closing}\n"
    assert takes(start_of(playground, reply), text)
    thought, content, calls = parse(reply, text)
    assert (thought, content, len(calls)) == (f"a{call}bc", "", 2)


def test_harmony_has_a_channel_for_each_part(playground):
    end, reply = "<|end|><|start|>assistant", reply_in(HARMONY)
    before = f"<|channel|>analysis<|message|>Hm.{end}<|channel|>commentary<|message|>One moment.{end}"
    start = start_of(playground, reply)
    for last, content, calls in (
        (HARMONY.write(CALLS[1:]), "", [["find_none", "{}"]]),
        (answered(reply, "!"), "!", []),
    ):
        assert takes(start, before + last)
        assert parse(reply, before + last) == ("Hm.", "One moment." + content, calls)
    assert not any(takes(start, text) for text in (before, "Hello", answered(reply, "a" + end)))


@each_format
def test_text_before_a_call_is_content(playground, row):
    reply, text = reply_in(row), "Let me <see>.\n\n" + row.write(CALLS[1:])
    if row.after_text:
        assert takes(start_of(playground, reply), text)
        assert parse(reply, text) == ("", "Let me <see>.", [["find_none", "{}"]])
    else:
        assert not parse(reply, text)[2]


@each_format
def test_text_that_only_looks_like_a_call_is_content(playground, row):
    reply = reply_in(row)
    start = start_of(playground, reply)
    for text in ("", "Hello \n", "a <tool_call", '{"name"', '{"age": 3}', "<|python", "[TOOL", '{\n    "name": "Al"}'):
        assert takes(start, answered(reply, text))
        assert parse(reply, answered(reply, text)) == ("", text, [])


@each_format
def test_a_reply_cut_short_keeps_the_arguments_so_far(row):
    reply, text = reply_in(row), row.write(CALLS[:1])
    ((_, whole),) = parse(reply, text)[2]
    for end in range(len(text)):
        thought, content, calls = joined(reply, [text[:end]], last=False)
        assert not thought + content
        assert bool(calls) or end <= len(row.openings[0] + named(row.heads[0], "find"))
        assert all(whole.startswith(arguments) for _, arguments in calls)
    assert "</tool_call>" in parse(reply, text[: text.index("{</parameter>")], last=False)[2][0][1]


@each_format
def test_with_a_response_format_the_reply_is_calls_or_the_answer(playground, row):
    reply = reply_in(row, answer=from_json_schema({"type": ["object", "array"]}, "response_format"))
    start = start_of(playground, reply)
    assert not takes(start, answered(reply, "Hello"))
    for text in ('{"name": "find"}', '{"name": "<tool_call>"}', '{"name": "find", "arguments": {}}', "[1]"):
        assert takes(start, answered(reply, text))
        assert parse(reply, answered(reply, text)) == ("", text, [])
    assert calls_in(reply, row.write(CALLS[:1])) == CALLS[:1]


@pytest.mark.parametrize("answer", [from_regex(".+", "regex"), from_choice(["yes", "<think>a"], "choice")])
def test_a_choice_or_a_regex_needs_no_thinking_before_it(playground, answer):
    start = start_of(playground, reply_in(HERMES, [], answer=answer))
    texts = "yes", "<think>b</think>\n\nyes", "<think></think>\n\n<think>a", "<think>a", "<think>a</think>"
    assert [takes(start, text) for text in texts] == [True, True, True, False, False]


PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?  // as Codex's, in short
hunk: "*** Add: " name LF line+ -> add
    | "*** Delete: " name LF
name: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""


@pytest.mark.parametrize("row", [HERMES, QWEN_XML, GEMMA4], ids=lambda row: row.name)
@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        (
            from_ebnf(PATCH, "format"),
            ['*** Begin\n*** Add: é\n+say("a\\n")\t\n-\n*** Delete: b\n*** End\n'],
            ["", "*** Begin\n*** End", "*** Begin\n*** Add: a\nx\n*** End", "*** Begin\\n*** Delete: b\\n*** End"],
        ),
        (from_regex(r'(?i)a\n"+|b', "format"), ['A\n""', "b"], ["a", "bb", 'a\\n"']),
    ],
    ids=["lark", "regex"],
)
def test_a_text_grammar_holds_the_decoded_text(playground, row, grammar, valid, invalid):
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    reply = reply_in(row, [Tool("edit", schema, strict=False, text_grammar=grammar)])
    start = start_of(playground, reply)
    calls = {text: [Call("", "edit", {"input": text})] for text in valid + invalid}
    assert [text for text in calls if takes(start, row.write(calls[text]))] == valid
    assert all(calls_in(reply, row.write(calls[text])) == calls[text] for text in valid)


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {}


HOPELESS = {
    "malformed": {"properties": {"a": {"type": "text", "minimum": "1"}, "b": 3}, "required": "a"},
    "bad reference": {"properties": {"a": {"$ref": "#/nowhere"}, "b": {"$ref": "#/properties/b"}}},
    "unsatisfiable": {"properties": {"a": {"type": "string", "minLength": 2, "maxLength": 1}}, "required": ["a"]},
    "endless": {"type": "object", "properties": {"b": {"$ref": "#"}}, "required": ["b"]},
    "no object": {"type": "string"},
    "not a number": {"properties": {"a": {"maximum": float("nan")}}},
    "surrogate": {"properties": {"\ud800": {"type": "string"}}},
    "deep": nested(400),
    "long": {"properties": {"a": {"enum": [f"{n:01000}" for n in range(1200)]}}},
    "many rules": {"properties": {"a": {"prefixItems": [{"const": [n]} for n in range(4000)]}}},
}


@pytest.mark.parametrize("row", [HERMES, QWEN_XML], ids=lambda row: row.name)
@pytest.mark.parametrize("case", [*HOPELESS, "recursive text", "no grammar"])
def test_a_tool_that_is_not_strict_never_fails_and_costs_the_others_nothing(playground, row, case):
    text = {"recursive text": 'start: "(" start? ")"', "no grammar": "what?"}.get(case)
    odd = Tool("odd", HOPELESS.get(case), strict=False, param="odd", text_grammar=text and from_ebnf(text, "odd"))
    reply = reply_in(row, [odd, TOOLS[0]._replace(strict=False)])
    assert {each.param for each in playground.builder.build(reply_grammar(reply)).unenforced} == {"odd"}
    start = start_of(playground, reply)
    arguments = {"input": "x"} if text else {"b": {"b": 1}} if case == "endless" else {"a": "x"}
    calls = [Call("", "odd", arguments), CALLS[0]]
    assert takes(start, row.write(calls))
    assert calls_in(reply, row.write(calls)) == calls
    assert not takes(start, row.write([Call("", "find", {})]))


@each_format
def test_among_many_tools_each_can_be_called_and_drafts_go_on(playground, row):
    names = [f"{server}_{verb}{index or ''}" for server in ("a", "ab", "b") for verb in "xy" for index in range(12)]
    reply = reply_in(row, list(map(Tool, names)))
    start = start_of(playground, reply)
    for name in names:
        calls = [Call("", name, {}), Call("", names[0], {})][: 1 + bool(row.separators)]
        assert takes(start, row.write(calls)), name
    assert calls_in(reply, row.write(calls)) == calls
    assert not takes(start, row.write([Call("", "a_x12", {})]))
    matcher = playground.matcher(reply_grammar(reply))
    for token in playground.vocabulary.encode(row.write(calls)):
        matcher.commit(token)
    assert not matcher.is_dear


def test_a_schema_that_many_parameters_refer_to_is_read_once():
    reads = []

    class Watched(list):
        def __iter__(self):
            reads.append(1)
            return super().__iter__()

    properties = {f"p{index}": {"$ref": "#/$defs/large"} for index in range(100)}
    types = parameter_types({"properties": properties, "$defs": {"large": {"enum": Watched(["a", "b"])}}})
    assert types.named == {name: ["string"] for name in properties}
    assert len(reads) == 1


def test_a_parser_has_its_pattern_of_heads_before_it_is_fed(monkeypatch):
    parser = Parser(reply_in(HERMES))
    monkeypatch.delattr(Reply, "head")
    assert parser.feed(HERMES.write(CALLS[1:]), True) == [CallStart(0, "find_none"), Arguments(0, "{}")]


def test_a_name_may_hold_anything(playground):
    tools = [Tool(name) for name in ('a"b', "{id}", "é.*", "{name}")]
    for row in HERMES, formats.MISTRAL:
        calls, reply = [Call("", tool.name, {}) for tool in tools], reply_in(row, tools)
        assert takes(start_of(playground, reply), row.write(calls))
        assert calls_in(reply, row.write(calls)) == calls


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [Tool("a"), Tool("a")]}, "tools", "2 tools are named 'a'"),
        ({"choice": Named("shout")}, "tool_choice", "'shout'"),
        ({"tools": [Tool("a"), Tool("b", {"contains": {}}, param="tools[1]")]}, "tools[1]", "`contains`"),
        ({"tools": [Tool("a", {"type": "string"}, param="tools[0]")]}, "tools[0]", "No document"),
        ({"tools": [Tool("a", text_grammar=from_ebnf('start: "a" start?', "format"))]}, "format", "recursive"),
        ({"answer": from_json_schema({"contains": {}}, "response_format")}, "response_format", "`contains`"),
    ],
)
def test_a_refusal_blames_the_field_at_fault(playground, fields, param, cause):
    with pytest.raises(RequestError, match=re.escape(cause)) as refusal:
        playground.compile(reply_grammar(reply_in(HERMES, **fields)))
    assert refusal.value.param == param
