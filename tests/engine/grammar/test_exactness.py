"""Both directions: what a grammar ends is valid, and what is valid can be written. jsonschema is the oracle."""

import contextlib
import json
import random
import re
from fractions import Fraction

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.errors import RequestError
from engine.grammar.spec import from_json_schema
from test_support.spelling import Speller

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
PATTERNS = ["^a", "b$", "^[^c]*$", "[0-9]", '^["\\\\a]+$', "^(?=.*a)(?!b)", "(^|b)a{2,30}", "(?i)^[a-c]{3}"]


def _multiple_of(validator, step, value, schema):
    """In decimal, as the standard says. jsonschema divides floats, and finds 0.07 no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError("no multiple")


Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"multipleOf": _multiple_of})

TEXT = st.text('abcAB01 "\\\n\t\0\x7f/é日😀', max_size=40).filter(lambda text: not text.endswith("\n"))  # see `$`
NUMBERS = st.one_of(
    st.integers(-40, 40),
    st.integers(-4000, 4000).map(lambda hundredths: hundredths / 100),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "d", "ab"]), inner),
    max_leaves=5,
)


def check(playground, schema, values, **walking):
    """Returns how many of the values were valid."""
    spec, validator = from_json_schema(schema, "schema"), Validator(schema)
    speller = Speller(playground.matchers.tokens, playground.compile(spec))
    for text in playground.walks(spec, count=5, limit=120, may_all_stray=True, **walking):
        assert validator.is_valid(json.loads(text)), (schema, text)
    for value in values:
        assert speller.can_write(value, any_order=True) == validator.is_valid(value), (schema, value)
    return sum(map(validator.is_valid, values))


@settings(SEEDED, max_examples=100)
@given(data=st.data(), sample=TEXT, others=st.lists(TEXT, max_size=6))
def test_strings(playground, data, sample, others):
    """The schema is drawn around one value, so that there is always a valid one."""
    patterns = data.draw(st.lists(st.sampled_from(PATTERNS), max_size=2))
    schema = {
        "type": "string",
        "minLength": max(len(sample) - data.draw(st.integers(0, 40)), 0),
        "maxLength": len(sample) + data.draw(st.sampled_from([0, 1, 30, 200])),
        "allOf": [{}, *({"pattern": pattern} for pattern in patterns if re.search(pattern, sample))],
    }
    assert check(playground, schema, [sample, sample + "a", sample[1:], *others])


@settings(SEEDED, max_examples=200)
@given(data=st.data(), values=st.lists(NUMBERS, min_size=3, max_size=12), kind=st.sampled_from(["number", "integer"]))
def test_numbers(playground, data, values, kind):
    low, high = sorted(values[:2])
    schema = {"type": kind}
    for keywords, bound in (["minimum", "exclusiveMinimum"], low), (["maximum", "exclusiveMaximum"], high):
        schema |= dict.fromkeys(data.draw(st.sets(st.sampled_from(keywords), max_size=1)), bound)
    if step := data.draw(st.sampled_from([None, None, None, 0.01, 0.05, 0.25, 0.3, 0.15, 1, 2.5, 7, 100])):
        schema["multipleOf"] = step
        multiples = (
            round((round(value / step) + more) * step, 2) for value in values if abs(value) < 1e9 for more in (0, 1)
        )
        values = [*(value for value in values if abs(value) < 1e9), *multiples]
    try:
        check(playground, schema, values, haste=0.6)
    except RequestError:
        assert not any(map(Validator(schema).is_valid, values))


@pytest.mark.parametrize(
    ("name", "valid"),
    [
        ("date", st.dates().map(str)),
        ("date-time", st.datetimes().map(lambda moment: moment.isoformat() + "-03:30")),
        ("email", st.emails()),
        ("ipv4", st.ip_addresses(v=4).map(str)),
        ("ipv6", st.ip_addresses(v=6).map(str)),
        ("uuid", st.uuids().map(str)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats_with_lengths(playground, name, valid):
    spec = from_json_schema({"type": "string", "format": name, "minLength": 2, "maxLength": 255}, "schema")
    speller = Speller(playground.matchers.tokens, playground.compile(spec))

    @settings(SEEDED, max_examples=40)
    @given(valid)
    def can_be_written(value):
        assert speller.can_write(value, any_order=False)

    can_be_written()
    for text in playground.walks(spec):
        assert jsonschema.Draft202012Validator.FORMAT_CHECKER.conforms(json.loads(text), name), text


def tangled_schema(rng, depth=2, one_of=False):
    """Keywords thrown together, which may well contradict each other. Objects stay open to further members."""
    name, small = rng.choice("abc"), rng.randint(0, 3)
    options = [
        {"type": rng.sample(["object", "array", "string", "integer", "number", "null"], 2)},
        {"enum": rng.sample([0, 1, 2.5, "a", "bc", None, [1], {"a": 1}, {}], 4)},
        {rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.randint(-30, 30) / 10},
        {rng.choice(["minLength", "maxLength", "minItems", "maxItems", "maxProperties"]): small},
        {"minProperties": small % 2},
        {"multipleOf": rng.choice([0.5, 1])},
        {"pattern": rng.choice(PATTERNS)},
        {"required": [name]},
        {"propertyNames": {"maxLength": small}},
    ]
    if depth:
        one, other = (tangled_schema(rng, depth - 1, one_of) for _ in range(2))
        options += [{keyword: [one, other]} for keyword in ("allOf", "anyOf", "prefixItems", *["oneOf"] * 3 * one_of)]
        options += [{keyword: rng.choice([one, False])} for keyword in ("items", "additionalProperties")]
        options += [{"properties": {name: one, "d": other}}, {"patternProperties": {"^a": one, "b": other}}]
    drawn = {keyword: value for option in rng.sample(options, rng.randint(1, 4)) for keyword, value in option.items()}
    return {"additionalProperties": True} | drawn


@settings(SEEDED, max_examples=150)
@given(seed=st.integers(0, 10**6), values=st.lists(VALUES, min_size=8, max_size=8))
def test_any_mix_of_keywords(playground, seed, values):
    schema = {"type": "array", "items": tangled_schema(random.Random(seed)), "maxItems": 1}
    check(playground, schema, [[value] for value in values])


@pytest.mark.parametrize("seed", range(3))
def test_a_mix_with_one_of_is_enforced_or_refused(playground, seed):
    rng, enforced = random.Random(seed), 0
    for _ in range(60):
        with contextlib.suppress(RequestError):
            check(playground, tangled_schema(rng, one_of=True), [])
            enforced += 1
    assert enforced >= 25
