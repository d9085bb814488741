"""The grammar's state follows the committed text alone, and the grammar wins over every stop rule but length."""

import json
import random

import jsonschema
import pytest

from engine.grammar.spec import from_choice, from_ebnf, from_json_schema, from_regex
from engine.protocol import Finish
from test_support.engine import Answer, accepted, drafted
from test_support.grammars import random_schema

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
PERSON = from_json_schema(SCHEMA, "schema")


def assert_valid(rig, answer, schema=SCHEMA):
    assert answer.finish.reason == "stop"
    jsonschema.validate(json.loads(rig.text(answer)), schema)


@pytest.mark.parametrize("seed", range(25))
def test_documents_are_valid_and_the_same_under_every_proposer(rig, seed):
    schema = random_schema(random.Random(seed))
    request = rig.request(spec=from_json_schema(schema, "schema"), temperature=1.0, seed=seed, max_tokens=490)
    answer = Answer.of(rig.engine(model="self", method="suffix").run([request])["r"])
    assert answer == rig.plain(request)
    assert_valid(rig, answer, schema)


@pytest.mark.parametrize("where", ["first", "middle", "last", "past the end"])
def test_a_draft_is_cut_at_its_first_illegal_token(rig, where):
    expected = rig.plain(rig.request(spec=PERSON, max_tokens=99))
    text = rig.text(expected)
    at = {"first": 1, "middle": len(text) // 2, "last": len(text) - 1, "past the end": len(text)}[where]
    request = rig.request(spec=PERSON, max_tokens=99, prediction=text[:at] + "\t\t}]" + text[at:])
    outputs = rig.engine(method="ngram", ceiling=300).run([request])["r"]
    assert Answer.of(outputs) == expected
    assert accepted(outputs) > 0


def test_a_draft_may_be_hundreds_of_tokens_deep(rig):
    answer = rig.same_with_drafts(rig.request(spec=from_regex("[3-9]{400}", "regex"), max_tokens=450), ceilings=[300])
    assert (len(answer.tokens), answer.finish) == (400, Finish("stop"))


def test_constrained_requests_survive_preemption_beside_free_ones(rig):
    requests = [
        rig.request([3 + index] * 20, str(index), PERSON if index % 2 else None, max_tokens=60, ignore_eos=True)
        for index in range(6)
    ]
    engine = rig.engine(model="self", method="ngram", max_model_len=96, blocks=24)
    outputs = engine.run(requests)
    assert engine.scheduler.drain_events().preemptions > 0
    assert all(Answer.of(outputs[request.id]) == rig.plain(request) for request in requests)


def test_the_draft_model_is_masked_like_the_target(rig):
    outputs = rig.engine(model="twin").run([rig.request(spec=PERSON, temperature=1.0, max_tokens=99)])["r"]
    assert accepted(outputs) == drafted(outputs) > 0


def test_forced_text_is_drafted_and_credited_to_the_grammar(rig):
    words = rig.vocabulary.encode("the cat and the world of it")
    bias = tuple((token, 20.0 * len(rig.vocabulary.token_bytes[token])) for token in words)
    request = rig.request("?", spec=from_choice(["the cat and the world of it"], "choice"), logit_bias=bias)
    outputs = rig.engine(method="draft_model", ceiling=20).run([request])["r"]
    assert [len(output.tokens) for output in outputs] == [1, len(words) - 1]
    assert set(outputs[1].drafted_by) == {"grammar"}


@pytest.mark.parametrize("options", [{"min_tokens": 90}, {"ignore_eos": True}], ids=str)
def test_a_grammar_that_has_ended_ends_the_answer(rig, options):
    assert_valid(rig, rig.same_with_drafts(rig.request(spec=PERSON, max_tokens=99, **options)))


@pytest.mark.parametrize("options", [{"min_tokens": 9}, {"ignore_eos": True}], ids=str)
def test_those_options_hold_while_the_grammar_can_go_on(rig, options):
    request = rig.request(spec=from_regex("[3-9]+", "regex"), logit_bias=((2, 100.0),), max_tokens=9, **options)
    assert rig.text(rig.same_with_drafts(request)).isdigit()
    assert rig.plain(request).finish == Finish("length")


def test_stop_rules_that_are_legal_json_do_not_break_the_document(rig):
    every_byte = tuple(range(3, 259))
    for options in {"strings": ('"', ",", "}")}, {"token_ids": every_byte}:
        assert_valid(rig, rig.same_with_drafts(rig.request(spec=PERSON, max_tokens=99, **options)))


def test_a_stop_string_ends_a_document_that_is_whole_without_it(rig):
    answer = rig.same_with_drafts(rig.request(spec=from_regex("7(345)*", "regex"), strings=("345",), ignore_eos=True))
    assert (rig.text(answer), answer.finish.stop) == ("7", "345")


@pytest.mark.parametrize("eos", [0, 2])
def test_either_end_of_sequence_id_ends_a_document_but_only_a_finished_one(rig, eos):
    answer = rig.same_with_drafts(rig.request(spec=from_regex("7777+", "regex"), logit_bias=((eos, 100.0),)))
    assert (rig.text(answer), answer.tokens[-1]) == ("7777", eos)


def test_an_ending_token_never_adds_text_to_a_document(rig):
    options = {"logit_bias": ((2, 100.0),), "include_stop": True, "skip_special_tokens": False}
    answer = rig.plain(rig.request(spec=from_regex("7+", "regex"), **options))
    assert answer.finish == Finish("stop", cut=len("<|im_end|>"))


def test_a_grammar_that_forces_a_vast_and_ambiguous_text_is_read_only_a_little_ahead(rig):
    rules = ["root ::= a0", *(f"a{n} ::= a{n + 1} a{n + 1}" for n in range(14)), 'a14 ::= "x" | "xx"']
    request = rig.request(spec=from_ebnf("\n".join(rules), "grammar"), max_tokens=4)
    outputs = rig.engine(method="draft_model").run([request])["r"]
    assert (rig.text(Answer.of(outputs)), accepted(outputs)) == ("xxxx", 2)


def test_a_bias_against_the_only_legal_token_does_not_empty_the_row(rig):
    (token,) = rig.vocabulary.encode("7")
    request = rig.request(spec=from_regex("7{5}", "regex"), logit_bias=((token, -100.0),), temperature=0.5, top_p=0.1)
    assert rig.text(rig.same_with_drafts(request)) == "77777"
