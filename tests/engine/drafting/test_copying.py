"""Lookup and prediction, replayed over fixed answers."""

import random
from types import SimpleNamespace

import pytest

from engine.drafting.proposers.index import NgramIndex, match_at
from engine.drafting.proposers.lookup import LookupProposer
from engine.drafting.proposers.memory import AnswerMemory
from engine.drafting.proposers.prediction import PredictionProposer
from engine.protocol import Request, Sampling, Stopping

SOURCE = "".join(f"def f{n}(cat):\n    the_{n} = cat + {n * 37}\n    return the_{n}\n\n" for n in range(12))


def replay(proposer, prompt, answer, ceiling=8, resumed=0, **request):
    """The offsets in the answer of the tokens that were not guessed, after the `resumed` ones that it begins with."""
    context = SimpleNamespace(
        request=Request("r", tuple(prompt), Sampling(), Stopping(len(answer)), **request),
        tokens=[*prompt, *answer[:resumed]],
        draft=(),
        allows=lambda token: True,
    )
    guesser, misses = proposer.begin(context), []
    while (done := len(context.tokens) - len(prompt)) < len(answer):
        while len(context.draft) < ceiling and (guesses := guesser.guess()):
            context.draft += (guesses[0].token,)
        for offset, (guess, token) in enumerate(zip([*context.draft, None][:ceiling], answer[done:], strict=False)):
            context.tokens.append(token)
            if guess != token:
                misses.append(done + offset)
                break
        context.draft = ()
    proposer.end(context)
    return misses


def common_ending(left, right):
    return max(n for n in range(min(len(left), len(right)) + 1) if left[len(left) - n :] == right[len(right) - n :])


@pytest.mark.parametrize("seed", range(30))
def test_the_index_finds_what_a_brute_force_search_finds(seed):
    rng = random.Random(seed)
    tokens, shortest = [], rng.randint(1, 3)
    index = NgramIndex(tokens, shortest, 20)
    for _ in range(20):
        tokens += rng.choices(range(3), k=rng.randint(0, 6))
        index.update()
        tail = rng.choices(range(3), k=rng.randint(1, 20))
        lengths = [common_ending(tokens[:end], tail) for end in range(len(tokens))]
        longest = max(lengths, default=0)
        matches = index.find(tail)
        assert bool(matches) == (longest >= shortest)
        assert all(match.length == lengths[match.position] > longest / 4 for match in matches)


@pytest.mark.parametrize("vocab", [1, 2, 5, 5000])
@pytest.mark.parametrize("shortest", [1, 10, 400])
def test_a_text_indexed_at_once_is_found_as_one_indexed_token_by_token(vocab, shortest):
    rng = random.Random(vocab)
    text = rng.choices(range(vocab), k=700) * 2
    for first, most in (300, 300), (1300, 260), (1100, 700):
        at_once, by_token = NgramIndex(text[:first], shortest, 500), NgramIndex([], shortest, 500)
        for _ in range(5):
            at_once.update(most)
        for end, token in enumerate(text):
            by_token.tokens.append(token)
            by_token.update()
            if end >= first:
                at_once.tokens.append(token)
                at_once.update()
        for end in range(1, len(text), 11):
            assert at_once.find(text[:end][-450:]) == by_token.find(text[:end][-450:])


def test_lookup_needs_its_shortest_match_and_then_copies_to_the_end():
    passage = list(range(100, 400))
    assert replay(LookupProposer(10, 50, False), [1, *passage, 2], passage, ceiling=300) == list(range(10))


def test_lookup_continues_one_repeated_token_past_the_end_of_the_context():
    assert replay(LookupProposer(10, 50, False), [7] * 60, [7] * 900, ceiling=300) == []


def test_remembered_answers_are_ranked_by_frequency():
    proposer = LookupProposer(1, 32, True)
    for answer in [[5, 6, 7]] * 100 + [[5, 8, 9]] * 10 + [[5, 6, 4]] * 10:
        replay(proposer, [1, 2], answer)
    assert replay(proposer, [1, 2], [5, 6, 7]) == []
    assert replay(proposer, [1, 2], [5, 6, 7], cache_salt="other") == [0, 1, 2]


@pytest.mark.parametrize("salts", [1, 7, 10_000])
def test_the_memory_is_bounded_and_keeps_the_newest_answer(salts):
    memory, rng = AnswerMemory(1, 32, capacity=2000), random.Random(0)
    keys = {memory.key(str(salt)) for salt in range(salts)}
    for index in range(400):
        key, answer = memory.key(str(index % salts)), rng.sample(range(5000), rng.choice([3, 50, 3000]))
        memory.remember(key, answer)
        assert any(page.find(answer[:2]) for page in memory.pages(key))
    assert 0 < sum(len(page.tokens) for key in keys for page in memory.pages(key)) <= 2000


@pytest.mark.parametrize(
    ("answer", "most_misses"),
    [
        (SOURCE, 0),
        ("Here it is:\n" + SOURCE, 10),
        (SOURCE.replace("    return the_5", "    log(1)\n    return the_5"), 12),
        (SOURCE.replace("    the_7 = cat + 259\n", ""), 4),
        (SOURCE[:150] + SOURCE[450:], 6),
        (SOURCE.replace("111", "x"), 4),
    ],
    ids=["unchanged", "preamble", "insertion", "deletion", "long deletion", "change"],
)
def test_a_prediction_finds_its_place_again(rig, answer, most_misses):
    misses = replay(PredictionProposer(rig.vocabulary, 999), [1], rig.vocabulary.encode(answer), prediction=SOURCE)
    assert len(misses) <= most_misses


@pytest.mark.parametrize("predicted", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("written", ["\n", "\r\n"])
def test_a_prediction_tolerates_other_line_ends(rig, predicted, written):
    answer, prediction = rig.vocabulary.encode(SOURCE.replace("\n", written)), SOURCE.replace("\n", predicted)
    assert len(replay(PredictionProposer(rig.vocabulary, 999), [1], answer, prediction=prediction)) <= 2


@pytest.mark.parametrize("answer", [SOURCE, "Here it is:\n" + SOURCE, SOURCE.replace("\n", "\r\n")], ids=range(3))
@pytest.mark.parametrize("resumed", [40, 111, 200])
def test_a_resumed_answer_finds_its_place_in_the_prediction(rig, answer, resumed):
    tokens = rig.vocabulary.encode(answer)
    assert len(tokens) > resumed + 20
    assert replay(PredictionProposer(rig.vocabulary, 999), [1], tokens, resumed=resumed, prediction=SOURCE) == []


@pytest.mark.parametrize("resumed", [120, 170, 230])
def test_a_resumed_answer_keeps_its_place_among_passages_that_repeat(resumed):
    answer = [token for number in range(10) for token in (*range(100, 150), number)]
    vocabulary = SimpleNamespace(encode=lambda text: list(answer), token_bytes=[b"x"] * 150)
    assert replay(PredictionProposer(vocabulary, 999), [1], answer, resumed=resumed, prediction="x") == []


def test_lookup_copies_from_the_resumed_part_of_an_answer_and_remembers_it():
    proposer, passage = LookupProposer(1, 32, True), list(range(100, 140))
    assert replay(proposer, [1, 2], passage * 2, resumed=41) == []
    assert replay(proposer, [1, 2], passage) == []


@pytest.mark.parametrize("position", range(-9, 6))
def test_a_match_never_reaches_before_its_source(position):
    """After a rejected draft, the place where a copy would resume can lie there."""
    assert match_at([7] * 6, position, [7] * 4).length == min(max(position, 0), 4)


def test_a_long_prediction_is_tokenized_a_piece_a_step_into_the_same_tokens(rig):
    text, sizes = "".join(f"x{n} = {n * 37}\n" for n in range(2500)), []
    counting = SimpleNamespace(
        token_bytes=rig.vocabulary.token_bytes,
        encode=lambda piece: sizes.append(len(piece)) or rig.vocabulary.encode(piece),
    )
    assert replay(PredictionProposer(counting, 1 << 20), [5], rig.vocabulary.encode(text), prediction=text) == []
    assert sum(sizes) == len(text) > 5 * max(sizes)


def test_lookup_offers_each_continuation_that_it_has_seen_and_follows_each_branch():
    tokens = [5, 6, 7, 70, 5, 6, 8, 80, 5, 6, 8, 80, 1, 5, 6]
    request = Request("r", tuple(tokens), Sampling(), Stopping(9))
    context = SimpleNamespace(request=request, tokens=tokens, allows=lambda token: True)
    guesser = LookupProposer(1, 32, False).begin(context)
    for context.draft, expected in ((), [8, 7]), ((7,), [70]), ((8,), [80]), ((7, 70), [5]):
        assert [guess.token for guess in guesser.guess()] == expected
