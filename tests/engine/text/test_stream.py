from hypothesis import given, settings
from hypothesis import strategies as st

from engine.protocol import Finish, Stopping
from engine.text.stream import TextOffsets, TextRules, TextStream
from engine.vocabulary import Vocabulary

PIECES = (b"a", b"b", b"ab", b"\xf0\x9f", b"\x98", b"\x80", b"\xc3", b"\xa9", b"\xa9a", b"\xed\xa0", b"\xff", b"<s>")
VOCABULARY = Vocabulary(PIECES, frozenset({PIECES.index(b"<s>")}), None)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    steps=st.lists(st.lists(st.integers(0, len(PIECES) - 1), max_size=3), min_size=1, max_size=12),
    stops=st.lists(st.text("abé😀", min_size=1, max_size=4), max_size=3),
    include_stop=st.booleans(),
    skip_special=st.booleans(),
)
def test_the_joined_pieces_are_the_text_up_to_the_first_stop(steps, stops, include_stop, skip_special):
    stopping = Stopping(1, strings=tuple(stops), include_stop=include_stop, skip_special_tokens=skip_special)
    stream = TextStream(TextRules(VOCABULARY, stopping))
    data, streamed = b"", ""
    for number, tokens in enumerate(steps, start=1):
        data += b"".join(VOCABULARY.text_bytes(token, skip_special) for token in tokens)
        ends = [data.find(stop) + len(stop) * include_stop for stop in map(str.encode, stops) if stop in data]
        if ends or number == len(steps):
            end = min(ends, default=len(data))
            streamed += stream.feed(tokens, Finish("stop", cut=len(data) - end))
            break
        streamed += stream.feed(tokens)
    assert streamed == data[:end].decode(errors="replace")


def test_text_is_released_as_soon_as_it_cannot_become_a_stop():
    stream = TextStream(TextRules(VOCABULARY, Stopping(1, strings=("aab",))))
    assert [stream.feed([token]) for token in (1, 0, 0, 0, 6, 7)] == ["b", "", "", "a", "aa", "é"]


def test_the_tokens_of_one_character_share_its_offset():
    offsets = TextOffsets(VOCABULARY, skip_special=True, start=10)
    assert offsets.feed([2, 3, 4]) + offsets.feed([5, 11, 0]) == [10, 12, 12, 12, 13, 13]
