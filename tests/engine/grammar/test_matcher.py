import random

import pytest

from engine.grammar import matcher as matching
from engine.grammar.matcher import FORCED_BYTES
from engine.grammar.spec import from_choice, from_json_schema, from_regex, from_structural_tag
from test_support.grammars import allowed_tokens, random_schema, ready

IM_START = 1
ANY_TEXT = from_structural_tag({"format": {"type": "any_text"}}, "tag")
PROSE = from_json_schema({"items": {"type": "string", "maxLength": 100}, "minItems": 3}, "schema")
ANY_OBJECT = from_json_schema({"type": "object"}, "format")
SPECS = [ANY_OBJECT, ANY_TEXT, PROSE]
SPECS += [from_json_schema(random_schema(random.Random(seed)), "schema") for seed in range(8)]


@pytest.fixture(autouse=True)
def _no_mask_is_slow(monkeypatch):
    monkeypatch.setattr(matching, "DRAFT_SECONDS", 600)


def observe(matcher):
    return allowed_tokens(matcher.mask()), matcher.complete, matcher.exhausted, matcher.forced_text()


def next_tokens(playground, matcher):
    return [token for token in allowed_tokens(matcher.mask()) if token not in playground.eos_ids]


@pytest.mark.parametrize("spec", SPECS)
def test_drafts_leave_no_trace(playground, spec):
    grammar, rng = playground.compile(spec), random.Random(0)

    def replay(tokens):
        fresh = ready(playground.matchers.new(grammar))
        for token in tokens:
            fresh.commit(token)
        return fresh

    matcher, committed, draft, last_draft = replay([]), [], [], []
    for _ in range(300):
        action = rng.choice(["push"] * 4 + ["stray", "rewind", "commit", "commit"])
        if action in ("rewind", "commit"):
            last_draft, draft = draft or last_draft, []
        legal = next_tokens(playground, replay(committed + draft))
        again = [token for token in last_draft[len(draft) :][:1] if token in legal and rng.random() < 0.7]
        if action == "rewind" or not legal:
            matcher.rewind()
            draft = []
        elif action == "commit":
            committed.append(rng.choice(again or legal))
            matcher.commit(committed[-1])
            last_draft = last_draft[1:]
        else:
            token = rng.choice(again or legal) if action == "push" else rng.randrange(1000)
            assert matcher.push(token) == (token in legal)
            draft += [token] * (token in legal)
        if rng.random() < 0.5:
            assert observe(matcher) == observe(replay(committed + draft))


@pytest.mark.parametrize("spec", SPECS)
def test_the_mask_holds_exactly_the_tokens_that_can_be_pushed(playground, spec):
    matcher, rng = playground.matcher(spec), random.Random(1)
    for _ in range(40):
        legal = next_tokens(playground, matcher)
        assert (set(playground.eos_ids) <= set(allowed_tokens(matcher.mask()))) == matcher.complete
        assert matcher.exhausted == (not legal)
        for token in range(len(playground.vocabulary.token_bytes)):
            assert matcher.push(token) == (token in legal)
            matcher.rewind()
        if legal:
            matcher.commit(rng.choice(legal))


def test_a_draft_may_be_of_any_depth(playground):
    matcher = playground.matcher(from_regex("a{1000}", "regex"))
    (token,) = playground.vocabulary.encode("a")
    assert all(matcher.push(token) for _ in range(1000))
    assert matcher.exhausted
    assert not matcher.push(token)
    matcher.rewind()
    assert matcher.forced_text() == "a" * FORCED_BYTES


def test_a_mask_filled_while_drafting_is_not_filled_again(playground):
    matcher = playground.matcher(ANY_OBJECT)
    draft = playground.vocabulary.encode('{"name": 1')
    masks = [matcher.push(token) and matcher.mask() for token in draft]
    for token, mask in zip(draft, masks, strict=True):
        matcher.commit(token)
        assert matcher.mask() is mask
        assert not mask.flags.writeable


def test_an_illegal_commit_is_an_error(playground):
    with pytest.raises(ValueError, match="does not allow"):
        playground.matcher(ANY_OBJECT).commit(*playground.vocabulary.encode("x"))


def test_whole_keys_are_forced(playground):
    schema = {"properties": {"name": {"type": "boolean"}, "age": {"type": "integer"}}, "required": ["name", "age"]}
    matcher = playground.matcher(from_json_schema(schema, "schema"))
    assert matcher.forced_text() == '{"name": '
    assert all(map(matcher.push, playground.vocabulary.encode('{"name": t')))
    assert matcher.forced_text() == 'rue, "age": '


def test_forced_text_is_whole_characters(playground):
    matcher = playground.matcher(from_choice(["日é", "日è"], "choice"))
    assert matcher.forced_text() == "日"
    assert matcher.push(playground.vocabulary.token_bytes.index("日".encode()[:1]))
    assert matcher.forced_text() == ""


def test_a_special_token_is_allowed_only_where_a_structural_tag_names_it(playground):
    assert not playground.matcher(ANY_TEXT).push(IM_START)
    assert not playground.matcher(from_regex(".*", "regex")).push(IM_START)
    named = from_structural_tag({"format": {"type": "const_string", "value": "<|im_start|>a"}}, "tag")
    assert playground.matcher(named).push(IM_START)


@pytest.mark.parametrize("spec", [ANY_TEXT, from_regex("[^a]*", "regex")])
@pytest.mark.parametrize("text", [b"\x80", b"\xc0\x80", b"\xe0\x80\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xc3"])
def test_text_under_a_grammar_is_valid_utf8(playground, spec, text):
    matcher = playground.matcher(spec)
    tokens = [playground.vocabulary.token_bytes.index(bytes([byte])) for byte in text]
    assert not (all(map(matcher.push, tokens)) and matcher.complete)
    assert playground.accepts(spec, "é日😀".encode())
