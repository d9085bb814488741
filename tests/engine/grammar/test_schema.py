import datetime
import enum
import ipaddress
import json
import random
import socket
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest

from engine.errors import RequestError
from engine.grammar.schema.node import Node
from engine.grammar.spec import from_json_schema
from test_support.grammars import accepts, random_schema


def spec(schema):
    return from_json_schema(schema, "schema")


def assert_walks_are_valid(playground, schema, **options):
    validator = jsonschema.validators.validator_for(schema)(
        schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )
    for text in playground.walks(spec(schema), **options):
        assert validator.is_valid(json.loads(text)), (schema, text)


@pytest.mark.parametrize("seed", range(40))
def test_every_walk_through_a_drawn_schema_ends_in_a_valid_document(playground, seed):
    assert_walks_are_valid(playground, random_schema(random.Random(seed)), count=10)


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))

# A schema, and a value that it must leave possible.
ENFORCED = [
    ({"type": "string", "maxLength": 3}, 'a"\n'),
    ({"type": "string", "minLength": 30, "maxLength": 40}, "é" * 40),
    ({"type": "string", "maxLength": 10_000}, 'He said "no".\n' * 500),
    ({"type": "string", "minLength": 30}, "a" * 30 + 'He said "no".\n'),
    ({"type": "string", "minLength": 30, "maxLength": 120}, "a" * 30 + 'He said "no".\n'),
    ({"type": "string", "minLength": 100, "maxLength": 100}, "é" * 100),
    ({"type": "string", "format": "email", "maxLength": 254}, "christopher.wren@architecture.example.org"),
    ({"type": "string", "format": "uri"}, "http://127.0.0.1:11434/api"),
    ({"type": "string", "format": "uri"}, "s3://bucket/key.csv"),
    ({"type": "string", "format": "uri"}, "file:///home/jo/a%20b.txt"),
    ({"type": "string", "format": "uri"}, "mailto:jo@example.org"),
    ({"type": "string", "format": "base64"}, "aGk="),
    ({"type": "string", "maxLength": 80}, 'Ann said "go home" twice'),
    ({"type": "string", "maxLength": 64}, "C:\\Users\\bob"),
    ({"type": "string", "minLength": 100, "maxLength": 100}, '"\n' * 50),
    (
        {"type": "string", "format": "email", "maxLength": 254},
        "christopher.alexander.wren@" + "architecture-" * 9 + "x.org",
    ),
    ({"type": "string", "format": "email"}, "o'neil+a=b@[192.0.2.1]"),
    ({"type": "string", "format": "uri", "maxLength": 255}, "ftp://jo:pw@[2001:db8::1]:21/" + "a/" * 100 + "?b#c"),
    ({"type": "string", "format": "uri-reference"}, "./src"),
    ({"type": "string", "format": "uri-reference"}, "../a?b#c"),
    ({"type": "string", "format": "iri"}, "https://例.jp/é"),
    ({"type": "string", "format": "uri-template"}, "/users/{id}{?a,b*}"),
    ({"type": "string", "format": "ipv6"}, "::ffff:192.0.2.1"),
    ({"type": "string", "format": "date"}, "0800-02-29"),
    ({"type": "string", "format": "date-time"}, "2024-02-29T10:00:00.123456789Z"),
    ({"type": "string", "format": "phone"}, "call me"),
    ({"type": "string", "pattern": "(?i)^yes$"}, "YeS"),
    ({"type": "string", "pattern": "(^a|[0-9])"}, "b1"),
    ({"type": "string", "pattern": r"^\W\s$"}, "€\u00a0"),
    ({"type": "string", "pattern": r"^[\w\W]+[\d\D](\s|\S)$"}, "é日٣\x85"),
    ({"type": "number", "multipleOf": 0.25, "minimum": -3, "maximum": 7.5}, 7.5),
    ({"type": "integer", "multipleOf": 99_991, "maximum": 99_991, "minimum": 0}, 99_991),
    ({"type": "number", "exclusiveMinimum": 0}, b"0.%s1" % (b"0" * 299)),
    ({"type": "number", "maximum": 1}, 0.30000000000000004),
    ({"type": "number"}, 1e-300),
    ({"type": "array", "prefixItems": [{"type": "null"}, {"type": "null"}]}, [None]),
    ({"properties": {"a": {"minimum": 1}}}, {"a": "text"}),
    ({"patternProperties": {"^a": {"type": "integer"}, "b$": {"minimum": 3}}}, {"ab": 3}),
    ({"properties": {f"name{n}": {"const": 1} for n in range(99)}, "additionalProperties": {"const": 2}}, {"name": 2}),
    ({"$defs": {"n": {"$anchor": "n", "type": "null"}}, "$ref": "#n"}, None),
    (
        {
            "$id": "urn:a",
            "$defs": {"n": {"$id": "urn:n", "$defs": {"n": {"const": 1}}, "$ref": "#/$defs/n"}},
            "$ref": "urn:n",
        },
        1,
    ),
    ({"$schema": DRAFT_7, "definitions": {"n": {"type": "integer"}}, "$ref": "#/definitions/n", "maximum": 3}, 4),
    ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 4}, "abcd"),
    ({"type": "string", "pattern": "^[a-z]+$", "minLength": 35, "maxLength": 300}, "a" * 300),
    ({"type": "string", "pattern": r'^["\\\t\x01]{2}[\x00]$'}, '"\\\0'),
    ({"type": "string", "pattern": r"^\D\W\S.[^\s\d]$"}, "é-日\tx"),
    ({"type": "string", "pattern": "^a:|x$"}, "a:b"),
    ({"type": "string", "format": "email", "pattern": ZOD_EMAIL, "maxLength": 255}, "jo.smith@mail.example.org"),
    ({"type": "string", "format": "nanoid", "pattern": "^[a-zA-Z0-9_-]{21}$"}, "a" * 21),
    ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50"),
    ({"type": "string", "format": "date"}, "2024-02-29"),
    ({"type": "string", "enum": ["a", 1, "long"], "maxLength": 2}, "a"),
    ({"const": {"a": [1, None, "\0"]}}, {"a": [1, None, "\0"]}),
    ({"type": "integer", "multipleOf": 7, "minimum": -20}, -14),
    ({"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}, 9007199254740991),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1e-20}, b"0.000000000000000000005"),
    ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, -12.5),
    ({"$schema": DRAFT_4, "type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2}, 1),
    ({"$schema": DRAFT_7, "type": "array", "items": [{"const": 1}], "additionalItems": {"type": "null"}}, [1, None]),
    ({"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 1000}, [None] * 1000),
    ({"type": "object", "required": ["a"], "additionalProperties": {"type": "null"}}, {"a": None, "ab": None}),
    ({"properties": {"a": {"const": 1}}, "additionalProperties": {"const": 2}}, {"a": 1, "b": 2}),
    ({"properties": dict.fromkeys("abc", True), "minProperties": 2, "maxProperties": 2}, {"a": 1, "c": 2}),
    ({"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": {"const": 0}}, {"y": 0}),
    ({"properties": {"never": {"not": {}}, "a": {"title": "A", "x-unit": "m", "default": 1}}}, {"a": []}),
    ({"allOf": [{"properties": {"a": {"minimum": 1}}}, {"properties": {"a": {"maximum": 2}}}]}, {"a": 1.5}),
    ({"$defs": {"n": {"type": "integer"}}, "$ref": "#/$defs/n", "maximum": 3, "minimum": 3}, 3),
    ({"type": "string", "anyOf": [{"maxLength": 1}, {"pattern": "^ab$"}, {"type": "null"}]}, "ab"),
    ({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}),
    ({"type": "array", "items": {"$ref": "#"}, "maxItems": 2}, [[], [[]]]),
]


@pytest.mark.parametrize(("schema", "example"), ENFORCED, ids=lambda value: str(value)[:60])
def test_a_schema_admits_its_example_and_nothing_invalid(playground, schema, example):
    assert playground.accepts(spec(schema), example)
    assert_walks_are_valid(playground, schema)


def test_a_long_string_is_closed_at_its_limit_wherever_it_stands(playground):
    prose = {"type": "string", "minLength": 2, "maxLength": 100}
    schema = {"type": "array", "items": {"anyOf": [prose, {"const": "a"}]}, "minItems": 2, "maxItems": 2}
    strings = [each for text in playground.walks(spec(schema), count=40, haste=0) for each in json.loads(text)]
    assert 95 <= max(map(len, strings)) <= 100


@pytest.mark.parametrize("seed", range(10))
def test_bounds_admit_exactly_the_numbers_between_them(playground, seed):
    rng = random.Random(seed)
    low = rng.randint(-1500, 500)
    high = low + rng.randint(2, 1500)
    grammar = playground.compile(spec({"type": "number", "minimum": low / 100, "exclusiveMaximum": high / 100}))
    for hundredths in range(low - 120, high + 120):
        assert accepts(playground.matchers, grammar, f"{hundredths / 100:g}".encode()) == (low <= hundredths < high)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "object"}, b'{"a":  1}'),
        ({"type": "object"}, b'{"a": [1,\n2]}'),
        ({"type": "object"}, b'{"a":1}'),
        ({"type": "string"}, b'"a\tb"'),
        ({"type": "string"}, b'"\\ud800"'),
        ({"type": "string", "maxLength": 50}, b'"a\tb"'),
        ({"type": "string", "maxLength": 10_000}, b'"%s"' % (b"a" * 10_001)),
        ({"type": "string", "pattern": "^.*$"}, b'"a"b"'),
        ({"type": "string", "format": "date"}, b'"2023-02-29"'),
        ({"type": "number", "exclusiveMaximum": 1}, b"0.99999999999999999999"),
        ({"properties": {"a": {"const": 1}}, "additionalProperties": True}, b'{"a": 1, "a": 2}'),
        ({"properties": {"a": {"const": 1}}, "additionalProperties": True}, b'{"a": 1, "\\u0061": 2}'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_loose_white_space_and_invalid_documents_are_impossible(playground, schema, text):
    assert not playground.accepts(spec(schema), text)


def test_any_json_object_is_an_object(playground):
    spec = from_json_schema({"type": "object"}, "format")
    assert playground.accepts(spec, {"a": [1, -2.5e-7, "é\n", {"b": None}], "": True})
    assert all(isinstance(json.loads(text), dict) for text in playground.walks(spec))


UNENFORCEABLE = [
    ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ({"contains": {}}, "contains"),
    ({"not": {"type": "null"}}, "not"),
    ({"if": {}, "then": {}}, "if"),
    ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
    ({"unevaluatedProperties": False}, "unevaluatedProperties"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ({"type": "integer", "oneOf": [{"minimum": 0}, {"enum": [1]}]}, "oneOf"),
    ({"type": "integer", "multipleOf": 10**12 + 1}, "multipleOf"),
    ({"dependencies": {"a": ["b"]}}, "dependencies"),
    ({"patternProperties": {r"\ba": {}}, "additionalProperties": False}, "patternProperties"),
    ({"type": "object", "minProperties": 2}, "minProperties"),
    ({"properties": {f"m{n}": {"const": 1} for n in range(300)}, "maxProperties": 100}, "maxProperties"),
    ({"type": "string", "format": "regex"}, "format"),
    ({"type": "string", "pattern": r"(a)\1"}, "pattern"),
    ({"type": "string", "pattern": "("}, "pattern"),
    ({"enum": []}, "enum"),
    ({"type": "text"}, "type"),
    ({"minLength": "3"}, "minLength"),
    ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
    ({"$ref": "#/properties/a"}, "$ref"),
    ({"$ref": "#/$defs/missing"}, "$ref"),
]


@pytest.mark.parametrize(("schema", "keyword"), UNENFORCEABLE, ids=lambda value: str(value)[:60])
def test_a_schema_that_is_not_strict_names_what_it_goes_without_and_keeps_the_rest(playground, schema, keyword):
    whole = {"properties": {"a": schema, "b": {"const": 1}}, "required": ["a", "b"]}
    lenient = from_json_schema(whole, "schema", strict=False)
    assert ("schema", keyword, "#/properties/a") in [each[:3] for each in playground.builder.build(lenient).unenforced]
    assert {json.loads(text)["b"] for text in playground.walks(lenient)} == {1}


@pytest.mark.parametrize(("schema", "keyword"), UNENFORCEABLE, ids=lambda value: str(value)[:60])
def test_a_refusal_names_the_keyword_and_its_place(playground, schema, keyword):
    with pytest.raises(RequestError) as refusal:
        playground.compile(spec({"properties": {"a": schema}, "required": ["a"]}))
    assert f"`{keyword}`" in str(refusal.value)
    assert "#/properties/a" in str(refusal.value)
    assert refusal.value.param == "schema"


@pytest.mark.parametrize(
    "schema", [False, {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}]
)
def test_a_schema_without_a_finite_document_is_refused(playground, schema):
    with pytest.raises(RequestError, match="No document"):
        playground.compile(spec(schema))
    assert playground.builder.build(from_json_schema(schema, "schema", strict=False)).unenforced


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "pattern": r"^\p{Lu}[\p{L}-]+$", "maxLength": 4}, ["Éa-日"], ["éa", "A1", "Abcde"]),
        ({"type": "string", "pattern": r"^(?i)\P{L}k$"}, ['"K', "1k"], ["ak"]),
        ({"enum": ["é", "1"], "pattern": r"\p{L}"}, ["é"], ["1"]),
        ({"type": "number", "multipleOf": 0.01}, [19.99, -0.07, 3, 0.1], [0.001, 1.015]),
        ({"enum": [0.07, 0.075], "multipleOf": 0.01}, [0.07], [0.075]),
        ({"type": "object", "properties": {"a": {"const": None}}, "required": None}, [{}, {"a": None}], [{"a": 1}]),
        ({"type": "string", "uniqueItems": True, "if": {}}, ["a"], [[]]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_ordinary_constraints_are_enforced_even_when_strict(playground, schema, valid, invalid):
    assert [value for value in valid + invalid if playground.accepts(spec(schema), value)] == valid


def test_optional_members_cost_in_proportion_to_their_number(playground):
    schemas = [{"properties": {f"m{n:05}": {"type": "null"} for n in range(count)}} for count in (500, 2000)]
    small, large = (len(playground.compile(spec(schema)).serialized) for schema in schemas)
    assert large < 4.5 * small
    assert playground.accepts(spec(schemas[1]), {"m00007": None, "m01999": None})


def test_titled_constants_are_not_validated_pair_by_pair(playground, monkeypatch):
    checked, check = [], Node.accepts
    monkeypatch.setattr(Node, "accepts", lambda node, value: checked.append(value) or check(node, value))
    assert playground.accepts(spec({"oneOf": [{"const": n, "title": str(n)} for n in range(200)]}), 199)
    assert len(checked) < 10 * 200


def test_a_schema_with_too_many_rules_is_refused_in_plain_words(playground):
    with pytest.raises(RequestError, match="more rules than"):
        playground.compile(spec({"properties": {f"m{n}": {"type": "null"} for n in range(15_000)}}))


def test_a_remote_reference_is_refused_and_never_fetched(playground):
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        for schema in (remote, {"enum": [{"a": 1}], "properties": {"a": remote}}):
            with pytest.raises(RequestError, match="cannot be enforced"):
                playground.compile(spec(schema))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


LONG_URL = "https://www.example.org/" + "a-long-path/" * 7 + "%E6%97%A5" * 8


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    colour: Colour = pydantic.Field(Colour.RED, description="Of the coat")


class Tree(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow")
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None
    children: list["Tree"] = []


@pytest.mark.parametrize(
    ("annotation", "example"),
    [
        (Tree, {"pet": {"kind": "dog"}, "children": [{"pet": None}], "age": 3}),
        (dict[str, Any], {"a": [1]}),
        (dict[Colour, Annotated[float, pydantic.Field(gt=0, lt=1)]], {"red": 0.25}),
        (dict[Annotated[str, pydantic.Field(pattern="^a+$")], bool], {"aa": True}),
        (tuple[int, str], [1, "a"]),
        (datetime.datetime, "2024-02-29T10:00:00.5+01:00"),
        (datetime.time, "23:59:59Z"),
        (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (ipaddress.IPv4Address, "192.0.2.255"),
        (ipaddress.IPv6Address, "2001:db8::1"),
        (pydantic.Base64UrlBytes, "a-_b"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_pydantic_reads_what_its_schema_lets_through(playground, annotation, example):
    adapter = pydantic.TypeAdapter(annotation)
    assert playground.accepts(spec(adapter.json_schema()), example)
    for text in playground.walks(spec(adapter.json_schema())):
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("annotation", "example"), [(pydantic.HttpUrl, LONG_URL), (datetime.timedelta, "P1Y35DT2H30S")]
)
def test_where_pydantic_checks_more_than_its_schema_says_its_values_can_still_be_written(
    playground, annotation, example
):
    assert playground.accepts(spec(pydantic.TypeAdapter(annotation).json_schema()), example)
