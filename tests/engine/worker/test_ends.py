"""An end that falls inside a draft is the same end, and nothing after it is reported."""

import pytest

from engine.protocol import Finish

SAMPLED = {"temperature": 1.0, "seed": 3}


def letters(rig):
    """A bias that keeps the answer to letters, so that its text is easy to reason about."""
    tokens = enumerate(rig.vocabulary.token_bytes)
    return tuple((token, 100.0) for token, data in tokens if data.strip().isalpha())


@pytest.mark.parametrize("max_tokens", range(1, 13))
def test_max_tokens_ends_at_every_offset_of_a_draft(rig, max_tokens):
    answer = rig.same_with_drafts(rig.request(max_tokens=max_tokens, ignore_eos=True))
    assert (len(answer.tokens), answer.finish) == (max_tokens, Finish("length"))


@pytest.mark.parametrize("free", range(1, 9))
def test_the_context_limit_ends_at_every_offset_of_a_draft(rig, free):
    request = rig.request(range(3, 3 + 32 - free), max_tokens=100, ignore_eos=True)
    answer = rig.same_with_drafts(request, max_model_len=32)
    assert (len(answer.tokens), answer.finish) == (free, Finish("length"))


@pytest.mark.parametrize("eos", [0, 2])
@pytest.mark.parametrize("min_tokens", range(8))
def test_each_end_of_sequence_id_ends_as_soon_as_min_tokens_allows(rig, eos, min_tokens):
    answer = rig.same_with_drafts(rig.request(min_tokens=min_tokens, logit_bias=((eos, 100.0),)))
    assert answer.tokens.index(eos) == min_tokens == len(answer.tokens) - 1
    assert answer.finish == Finish("stop")


def test_ignore_eos_reads_on_past_end_of_sequence(rig):
    answer = rig.same_with_drafts(rig.request(ignore_eos=True, logit_bias=((2, 100.0),), max_tokens=6))
    assert answer.tokens == (2,) * 6


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("offset", range(8))
def test_a_stop_token_ends_at_every_offset_of_a_draft(rig, offset, include):
    options = SAMPLED | {"logit_bias": letters(rig)}
    free = rig.plain(rig.request(**options)).tokens
    kept = free[: free.index(free[offset]) + 1]
    answer = rig.same_with_drafts(rig.request(token_ids=(kept[-1],), include_stop=include, **options))
    assert (answer.tokens, answer.finish.stop) == (kept, kept[-1])
    shown = kept if include else kept[:-1]
    assert rig.text(answer).encode() == b"".join(rig.vocabulary.token_bytes[token] for token in shown)


@pytest.mark.parametrize("length", [1, 3, 9])
@pytest.mark.parametrize("offset", range(12))
def test_a_stop_string_cuts_where_it_first_occurs_even_across_tokens(rig, offset, length):
    options = SAMPLED | {"logit_bias": letters(rig)}
    text = rig.text(rig.plain(rig.request(**options)))
    stop = text[offset : offset + length]
    answer = rig.same_with_drafts(rig.request(strings=("never this", stop), **options), ceilings=(2, 3, 300))
    assert (rig.text(answer), answer.finish.stop) == (text[: text.index(stop)], stop)
    included = rig.plain(rig.request(strings=(stop,), include_stop=True, **options))
    assert rig.text(included) == text[: text.index(stop) + length]


def test_a_stop_string_waits_for_min_tokens(rig):
    (token,) = rig.vocabulary.encode("a")
    answer = rig.same_with_drafts(rig.request(strings=("a",), min_tokens=4, logit_bias=((token, 100.0),)))
    assert rig.text(answer) == "aaaa"
