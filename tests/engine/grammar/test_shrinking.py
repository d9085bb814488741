"""A grammar of fewer rules has the same language, and its size follows the schema's."""

import json
import random

import pytest

from engine.grammar import build
from engine.grammar.spec import from_ebnf, from_json_schema, from_structural_tag
from engine.text.tools import Tool, tools_grammar
from engine.text.tools.formats import HERMES
from test_support.grammars import allowed_tokens, random_schema

PROSE = [{"type": "string", "maxLength": length} for length in (100, 101, 100)]
TAGS = [
    {"type": "tag", "begin": f"<{name}>", "content": {"type": "regex", "pattern": "x+"}, "end": "!"} for name in "ab"
]


def tools(schemas):
    return tools_grammar(HERMES, [Tool(f"f{n}", schema) for n, schema in enumerate(schemas)], "required", True, None)


def members(count):
    kinds = [{"type": "integer"}, {"type": "array", "items": {"enum": ["a", "b"]}}, PROSE[0]]
    properties = {f"m{index}": kinds[index % 3] | {"description": str(index)} for index in range(count)}
    return {"properties": properties, "required": list(properties)}


SPECS = {
    **{f"tools {seed}": tools(random_schema(random.Random(seed + n)) for n in (0, 1, 0)) for seed in (0, 2, 4)},
    "ceilings": from_json_schema({"prefixItems": PROSE}, None),
    "aliases": from_ebnf('root ::= a\na ::= b\nb ::= "(" root ")" | c{2,300}\nc ::= d\nd ::= "x" | e\ne ::= "y"', None),
    "circles": from_ebnf('root ::= a "," c\na ::= "x" b | ""\nb ::= "y" a\nc ::= "x" d | ""\nd ::= "z" c', None),
    "empty": from_ebnf('root ::= "a" | b\nb ::= "" | c c "b"\nc ::= "" | "c" c', None),
    "root twice": from_ebnf('root ::= "a" b | "c"\nb ::= "a" b | "c"', None),
    "macro": from_structural_tag({"format": {"type": "triggered_tags", "triggers": ["<"], "tags": TAGS}}, None),
    "nul": from_structural_tag({"format": {"type": "const_string", "value": "a\0b"}}, None),
}


@pytest.mark.parametrize("name", SPECS)
def test_every_mask_is_that_of_the_grammar_as_written(playground, monkeypatch, name):
    shrunk = playground.compile(SPECS[name])
    monkeypatch.setattr(build, "shrink", lambda tag: None)
    written = playground.compile(SPECS[name])
    written = type(written)(f"{name}, as written", written.serialized)
    rng, pieces = random.Random(0), playground.vocabulary.token_bytes
    for _ in range(5):
        ours, theirs = playground.matchers.new(shrunk), playground.matchers.new(written)
        for _ in range(330):
            allowed = allowed_tokens(theirs.mask())
            assert allowed_tokens(ours.mask()) == allowed
            tokens = [token for token in allowed if token not in playground.eos_ids]
            if not tokens:
                break
            token = rng.choice([token for token in tokens if rng.random() < 0.1 and pieces[token] in b"<ab>"] or tokens)
            ours.commit(token)
            theirs.commit(token)


@pytest.mark.parametrize(
    "make",
    [lambda size: from_json_schema(members(3 * size), None), lambda size: tools([members(3)] * size)],
    ids=["members", "tools"],
)
def test_ten_times_the_members_or_tools_take_no_more_rules(playground, make):
    def rules(size):
        return len(json.loads(playground.compile(make(size)).serialized.partition("\n")[2])["grammar"]["rules"])

    assert rules(20) <= rules(2)
