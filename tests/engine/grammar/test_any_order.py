"""Objects whose members come in any order. jsonschema and a count of the keys are the oracle."""

import itertools
import json
import random

import jsonschema
import pytest

from engine.errors import RequestError
from engine.grammar.parser import Parser, Source
from engine.grammar.spec import from_structure


def start_of(playground, schema):
    spec = from_structure({"json_schema": schema, "layout": "json"}, "tools")
    source = Source.load(playground.compile(spec).serialized)
    return Parser.load(playground.matchers.tokens, source.lark, source.budget)


def takes(start, keys):
    """A prefix that the grammar takes must have a way on."""
    parser, data = start.copy(), ("{" + ", ".join(f'"{key}": 1' for key in keys) + "}").encode()
    taken = parser.consume_bytes(data)
    assert parser.complete or parser.allowed()[1], keys
    return taken == len(data)


@pytest.mark.parametrize("seed", range(40))
def test_every_order_of_every_valid_set_of_members_is_taken_and_nothing_else(playground, seed):
    rng = random.Random(seed)
    schema = {
        "properties": {name: rng.random() < 0.85 for name in "abc"},
        "required": rng.sample("abc", rng.randint(0, 2)),
        "minProperties": rng.randint(0, 1),
        "additionalProperties": True,
    }
    if seed % 3:
        schema |= {
            "additionalProperties": False,
            "minProperties": rng.randint(0, 3),
            "maxProperties": rng.randint(1, 4),
        }
    validator = jsonschema.Draft202012Validator(schema)
    orders = [keys for size in range(5) for keys in itertools.product("abcx", repeat=size) if keys.count("x") < 2]
    valid = [keys for keys in orders if len(set(keys)) == len(keys) and validator.is_valid(dict.fromkeys(keys, 1))]
    if not valid:
        with pytest.raises(RequestError, match="No document"):
            start_of(playground, schema)
        return
    start = start_of(playground, schema)
    assert [keys for keys in orders if takes(start, keys)] == valid, schema


def test_an_object_with_more_members_than_bits_loses_none(playground):
    names = [f"p{index}" for index in range(150)]
    start = start_of(playground, {"properties": dict.fromkeys(names, True), "required": names[-2:]})
    assert takes(start, reversed(names))
    assert not any(takes(start, keys) for keys in (names[:-1], [*names, names[-1]], [*names, names[0]]))


def test_a_document_keeps_the_order_of_its_schema(playground):
    spec = from_structure({"json_schema": {"properties": {"a": {}, "b": {}}}}, "response_format")
    assert [playground.accepts(spec, json.dumps(dict.fromkeys(keys)).encode()) for keys in ("ab", "ba")] == [
        True,
        False,
    ]
