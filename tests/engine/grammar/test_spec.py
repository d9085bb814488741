import json
import re

import pytest

from engine.errors import RequestError
from engine.grammar.spec import MAX_BYTES, from_choice, from_ebnf, from_json_schema, from_regex, from_structural_tag

SCHEMA = {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}


def tagged(schema, **options):
    content = {"type": "json_schema", "json_schema": schema, **options}
    tag = {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}
    return {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag]}}


def legacy(schema):
    return {"structures": [{"begin": "<f>", "schema": schema, "end": "</f>"}], "triggers": ["<f"]}


def test_a_schema_may_come_as_text():
    assert from_json_schema(json.dumps(SCHEMA), "a") == from_json_schema(SCHEMA, "a")


def test_the_key_follows_the_order_of_properties_but_not_the_field():
    one, other = ({"properties": dict.fromkeys(names, True)} for names in ("ab", "ba"))
    assert from_json_schema(one, "a").key == from_json_schema(one, "b").key != from_json_schema(other, "a").key


@pytest.mark.parametrize(
    ("pattern", "example"),
    [
        (r"\d{3}-\d{4}", "555-1234"),
        (r"^(yes|no)$", "no"),
        (r"(\w+ ){1,3}é?", "a bc é"),
        (r"(?=.*\d)(?!0)[a\d]{2,4}", "a0"),
        (r"[^\n]{0,30}\.", "\t日本."),
        (r"(a|b)*a(a|b){13}", "ba" + "b" * 13),
        ("", ""),
        (r"(?i)straße (?s:.)", "STRAßE \n"),
        (r"a/b\x00", "a/b\0"),
    ],
)
def test_a_regex_holds_the_whole_text(playground, pattern, example):
    assert playground.accepts(from_regex(pattern, "regex"), example.encode())
    for text in playground.walks(from_regex(pattern, "regex")):
        assert re.fullmatch(pattern, text)


def test_a_regex_may_be_spelled_as_in_javascript(playground):
    spec = from_regex(r"(?<user>[\w-.]+)[\\w-y]", "regex")
    assert playground.accepts(spec, b"a-b.cx")
    assert not playground.accepts(spec, b"a/x")
    assert not playground.accepts(spec, b"a-")


def test_a_choice_is_one_of_its_strings_whatever_they_hold(playground):
    choices = ["", "a", "ab", 'q"\\', "x|y\n", "\0z", "😀", "<|im_start|>"]
    assert set(playground.walks(from_choice(choices, "choice"), count=150)) == set(choices)


def test_a_schema_or_grammar_may_be_as_a_file_on_windows_holds_it(playground):
    assert playground.accepts(from_json_schema('\ufeff\r\n{\r\n"const": 1\r\n}\r\n', "schema"), 1)
    assert playground.accepts(from_ebnf('\ufeff# two\r\nroot ::= a a\r\n\r\na ::= "1"\r\n', "grammar"), 11)


def test_a_grammar_may_be_lark(playground):
    spec = from_ebnf('?start: sum\nsum: INT ("+" INT)* // a comment\n%import common.INT\n%ignore " "', "grammar")
    assert playground.accepts(spec, b"1 + 23")
    assert not playground.accepts(spec, b"1 +")
    assert playground.matcher(from_ebnf('start: <|im_start|> "<a>"', "grammar")).push(1)


def test_ebnf_may_be_recursive(playground):
    for text in playground.walks(from_ebnf('root ::= "(" root ")" | "x"', "grammar")):
        assert text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2)


@pytest.mark.parametrize("shape", [tagged, legacy, lambda schema: json.dumps(legacy(schema))])
def test_a_structural_tag_holds_only_what_follows_its_trigger(playground, shape):
    spec = from_structural_tag(shape(SCHEMA), "tag")
    assert playground.accepts(spec, b'Any text <f>{"a": 1}</f> and more')
    assert not playground.accepts(spec, b'<f>{"a": 3}</f>')
    assert not playground.accepts(spec, b'<f>{"a":  1}</f>')


@pytest.mark.parametrize(
    ("make", "value", "cause"),
    [
        (from_json_schema, "{", "not valid JSON"),
        (from_json_schema, "[]", "object or a boolean"),
        (from_json_schema, '{"minimum": NaN}', "NaN"),
        (from_json_schema, {"const": "\ud800"}, "surrogate"),
        (from_json_schema, {"description": "a" * MAX_BYTES}, "1 MiB"),
        (from_json_schema, '{"allOf": [' * 5000, "not valid JSON"),
        (from_regex, "(", "not a regular expression"),
        (from_regex, r"\bword", "word boundary"),
        (from_regex, "(?!a)a", "no text"),
        (from_regex, r"\p{Nonsense}", "property"),
        (from_ebnf, "start: missing", "missing"),
        (from_ebnf, "start: <|nonsense|>", "no token"),
        (from_ebnf, "start: a\na[max_tokens=3]: /a*/", "max_tokens"),
        (from_structural_tag, {"format": {"type": "token", "token": 10**6}}, "no token"),
        (from_structural_tag, {"format": {"type": "sequence", "elements": [1]}}, "an object"),
        (from_structural_tag, {"structures": legacy({})["structures"], "triggers": ["<g"]}, "`triggers`"),
        (from_choice, [], "at least one"),
        (from_ebnf, " ", "empty"),
        (from_ebnf, "root ::= missing", "missing"),
        (from_ebnf, 'root ::= "a" | loop\nloop ::= "b" loop', "`loop`"),
        (from_ebnf, 'root ::= "a" []', "never end"),
        (from_ebnf, "root[max_tokens=3] ::= [a-z]*", "max_tokens"),
        (from_structural_tag, {}, "`format`"),
        (from_structural_tag, {"format": {"type": "poem"}}, "poem"),
        (from_structural_tag, {"structures": [{}], "triggers": []}, "`begin`"),
        (from_structural_tag, legacy({"contains": {}}), "`contains`"),
        (from_structural_tag, tagged({"contains": {}}), "`contains`"),
        (from_structural_tag, tagged({}, any_order=True), "`any_order`"),
    ],
    ids=lambda value: str(getattr(value, "__name__", ascii(value)))[:30],
)
def test_a_bad_spec_is_refused_with_its_cause(playground, make, value, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        playground.compile(make(value, "field"))
    assert refusal.value.param == "field"
