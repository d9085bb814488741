"""A Lark grammar as a regular expression. llguidance's own reading of the grammar is the oracle."""

import itertools
import re

import llguidance
import pytest

from engine.grammar.lark import Unenforceable
from engine.grammar.regular import lark_as_regex

BYTES = llguidance.LLTokenizer("byte", slices=[])


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "a" x* ["1"] # a note\nx: "/" -> slash\n\n  | (" " | "\\n") "A"',
        '?start: "a"~2 | "1"~1..2 "/" | "A"{2,3}',
        'start: "a"i /[a\\/]/i | "0".."9"+ END\nEND: "/" "/"?',
        "start: INT NL | WORD LF\n%import common (INT, WORD)\n%import common.LF\n%import common.NEWLINE -> NL",
        'start: "a" (PAIR "/")? "a"\nPAIR: "1" "1"\n%ignore " "',
    ],
)
def test_it_has_the_same_texts(grammar):
    theirs, ours = llguidance.LLMatcher(BYTES, grammar, log_level=0), re.compile(lark_as_regex(grammar))
    texts = ["".join(run) for size in range(5) for run in itertools.product("aA1/ \n", repeat=size)]
    texts = [text for text in [*texts, "a 11 /a", "a1 1/a"] if text == text.strip(" ")]  # it ignores nothing there
    valid = [text for text in texts if theirs.validate_tokens([*text.encode(), BYTES.eos_token]) > len(text)]
    assert valid
    assert list(filter(ours.fullmatch, texts)) == valid


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: "(" start ")" | "a"', "`start` is recursive"),
        ("start: other", "`other` is not defined"),
        ('start: ("a"', "cannot read"),
        ('start: "a"..', "cannot read"),
        ("start: %json {}", "cannot read '%json'"),
        ("%import python.NAME\nstart: NAME", "cannot read the line"),
        ("start: r0\n" + "\n".join(f"r{n}: r{n + 1} r{n + 1}" for n in range(40)) + '\nr40: "a"', "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_regular_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(Unenforceable, match=re.escape(cause)):
        lark_as_regex(grammar)
