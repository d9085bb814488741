from hypothesis import given, settings
from hypothesis import strategies as st

from engine.protocol import Finish, Stopping
from engine.worker.stops import StopStrings


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    tokens=st.lists(st.lists(st.sampled_from("aé".encode()), max_size=4).map(bytes), max_size=10),
    stops=st.lists(st.text("aé", min_size=1, max_size=4), min_size=1, max_size=4),
    armed_from=st.integers(0, 3),
    include=st.booleans(),
)
def test_the_stop_that_ends_first_wins_and_then_the_longest(tokens, stops, armed_from, include):
    strings, text = StopStrings(Stopping(1, strings=tuple(stops), include_stop=include)), b""
    for number, token in enumerate(tokens):
        old, text = len(text), text + token
        spans = [(end, start) for end in range(old + 1, len(text) + 1) for start in range(end)]
        found = [(end, start) for end, start in spans if text[start:end] in map(str.encode, stops)]
        finish = strings.append(token, number >= armed_from, None)
        if found and number >= armed_from:
            end, start = found[0]
            assert finish == Finish("stop", len(text) - (end if include else start), text[start:end].decode())
            return
        assert finish is None
