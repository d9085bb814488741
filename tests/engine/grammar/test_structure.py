"""GBNF and structural tags mean what they mean to xgrammar, whose own matcher is the oracle."""

import itertools
import json
import random

import pytest
import xgrammar

from engine.grammar.parser import Parser, Source
from engine.grammar.spec import from_ebnf, from_structural_tag
from test_support.grammars import allowed_tokens

IM_START = 1


def assert_same_language(playground, spec, theirs, pieces, longest):
    source = Source.load(playground.compile(spec).serialized)
    start = Parser.load(playground.matchers.tokens, source.lark, source.budget)
    compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1).compile_grammar(theirs)
    accepted = 0
    for text in ("".join(run) for size in range(longest + 1) for run in itertools.product(pieces, repeat=size)):
        parser, oracle = start.copy(), xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        expected = oracle.accept_string(text) and oracle.is_completed()
        assert (parser.consume_bytes(text.encode()) == len(text.encode()) and parser.complete) == expected, text
        accepted += expected
    return accepted


def random_gbnf(rng):
    def element():
        part = rng.choice(['"a"', '"ab"', '"é"', "[ab]", "[^a]", "root", "x", "y", '("b" | "a" x)'])
        return part + rng.choice(["", "", "", "?", "*", "+", "{1,2}"])

    def body():
        runs = [" ".join(element() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2))]
        return " | ".join([*runs, rng.choice(['""', '"b"', '"aa"'])])

    return "\n".join(f"{name} ::= {body()}" for name in ("root", "x", "y"))


@pytest.mark.parametrize("seed", range(40))
def test_a_drawn_gbnf_has_the_same_texts(playground, seed):
    text = random_gbnf(random.Random(seed))
    assert assert_same_language(playground, from_ebnf(text, None), xgrammar.Grammar.from_ebnf(text), "abé", 4)


@pytest.mark.parametrize(
    ("text", "valid", "invalid"),
    [
        ('root ::= "a" gap "b"\ngap ::= | " "', ["ab", "a b"], ["a  b"]),
        ('root ::= ( | "|") x\nx ::= "x" | # none\ny ::= [|]', ["", "|x"], ["||"]),
        ('root ::= [a-z]+ "a" | "(" root ")"', ["(baa)"], ["(ab)"]),
        ('root ::= word "!"\nword[max_chars=3] ::= [a-z]*', ["abc!"], ["abcd!"]),
        ('root ::= .+ "." [.] a.b # .\na.b ::= .', ["日\n..😀"], ["a.aa", "..a"]),
        ('root ::= Regex("a+") "a"', ["aaa"], ["a"]),
        ('root ::= "(" root ")" | list\nlist ::= "a" ("," list)?', ["(" + "a," * 2000 + "a)"], ["a,"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_gbnf_as_people_write_it(playground, text, valid, invalid):
    assert [each for each in valid + invalid if playground.accepts(from_ebnf(text, None), each.encode())] == valid


@pytest.mark.parametrize(
    "text",
    [
        'root ::= TagDispatch(("<", x), loop_after_dispatch=true, excludes=("bb",))\nx ::= "a" | "ab"',
        'root ::= TagDispatch(("<a", x), ("<b", x), loop_after_dispatch=false)\nx ::= "a"+',
        'root ::= TagDispatch(("<", x), loop_after_dispatch=true)\nx ::= "a" x? "b"',
        'root ::= x "a"\nx[lazy] ::= [ab]* "b"',
        'root ::= Substring("a", "<b", "a") "b"',
        'root ::= Regex("a.*", json_string=true)',
    ],
)
def test_xgrammars_macros_have_the_same_texts(playground, text):
    assert assert_same_language(playground, from_ebnf(text, None), xgrammar.Grammar.from_ebnf(text), 'ab<"', 5)


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def const(value):
    return {"type": "const_string", "value": value}


ANY = {"type": "any_text"}
NULL = {"type": "json_schema", "json_schema": {"type": "null"}}
TAGS = [tag("<a>", NULL, "</>"), tag("<b>", ANY, ["</>", "!"])]
FORMATS = [
    *(
        {**kind, "tags": TAGS, "at_least_one": some, "stop_after_first": once}
        for kind in (
            {"type": "triggered_tags", "triggers": ["<a", "<b"]},
            {"type": "tags_with_separator", "separator": "!"},
        )
        for some in (False, True)
        for once in (False, True)
    ),
    {"type": "triggered_tags", "triggers": ["<a"], "tags": TAGS[:1], "excludes": ["!"]},
    tag("<b>", {"type": "triggered_tags", "triggers": ["<a"], "tags": TAGS[:1]}, "!"),
    *({"type": "dispatch", "rules": [["<a>", NULL], ["<b>", const("!")]], "loop": loop} for loop in (False, True)),
    {"type": "sequence", "elements": [{"type": "regex", "pattern": "[a-z!]*"}, const("null!")]},
    {"type": "plus", "content": {"type": "or", "elements": [NULL, const("!"), const("!<a>")]}},
    {"type": "repeat", "min": 1, "max": 2, "content": {"type": "sequence", "elements": [NULL, const("!")]}},
    {"type": "star", "content": TAGS[1]},
    {"type": "optional", "content": {"type": "grammar", "grammar": 'root ::= "<a>" root "</>" | "!"'}},
]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format["type"])
def test_a_structural_tag_has_the_same_texts(playground, format):
    whole = {"type": "structural_tag", "format": format}
    theirs = xgrammar.Grammar.from_structural_tag(json.dumps(whole))
    assert assert_same_language(
        playground, from_structural_tag(whole, None), theirs, ["<a>", "<b>", "</>", "null", "!"], 5
    )


def test_free_text_without_a_marker_ends_where_the_document_begins(playground):
    spec = from_structural_tag({"format": {"type": "sequence", "elements": [ANY, NULL]}}, None)
    assert [playground.accepts(spec, text) for text in (b"so: null", b"null", b"so: ")] == [True, True, False]


OBJECT = {"type": "json_schema", "json_schema": {"type": "object"}}


@pytest.mark.parametrize(
    ("before", "valid", "invalid"),
    [
        ([ANY, const("Answer: ")], ['so {Answer: {"a": 1}', "Answer: no. Answer: {}"], ["so {}", "Answer: {"]),
        ([{"type": "regex", "pattern": ".*"}], ['so {"a": 1}', "{}"], ["so", "\n{}"]),
        ([{"type": "any_text", "excludes": ["!"]}], ['so {"a": 1}', "{}"], ["so", "!{}"]),
    ],
)
def test_free_text_does_not_swallow_the_document_after_it(playground, before, valid, invalid):
    spec = from_structural_tag({"format": {"type": "sequence", "elements": [*before, OBJECT]}}, None)
    assert [each for each in valid + invalid if playground.accepts(spec, each.encode())] == valid


def test_a_structural_tag_may_dispatch_on_tokens(playground):
    (x,) = playground.vocabulary.encode("x")
    opened = tag({"type": "token", "token": "<|im_start|>"}, const("7"), {"type": "token", "token": x})
    format = {"type": "token_triggered_tags", "trigger_tokens": [IM_START], "tags": [opened]}
    matcher = playground.matcher(from_structural_tag({"format": format}, None))
    for token in (x, IM_START):
        assert matcher.complete
        matcher.commit(token)
    (seven,) = allowed_tokens(matcher.mask())
    matcher.commit(seven)
    assert allowed_tokens(matcher.mask()) == [x]
    matcher.commit(x)
    assert matcher.complete
