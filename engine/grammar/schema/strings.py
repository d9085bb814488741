"""Rules for JSON strings: values, and the names of an object's further members."""

import math
from collections.abc import Sequence

from engine.grammar.ebnf import Rules, Unenforceable, counted
from engine.grammar.regular.expression import ANYTHING, Expression, either, text
from engine.grammar.regular.pattern import search, whole_match
from engine.grammar.regular.rules import FEW_WIDE_STATES, RegularWriter
from engine.grammar.schema.case import Case
from engine.grammar.schema.formats import FORMATS
from engine.grammar.schema.node import Node

LONG = 100  # characters; from this ceiling on a string is prose, which needs line breaks and quotes

_QUOTE = r'"\""'
_RAW = r'[^"\\\u0000-\u001f]'
_ESCAPE = r'"\\" ["\\/bfnrt]'
_HEX = "[0-9a-fA-F]"
_UNICODE_ESCAPES = (  # no lone surrogate, which strict parsers refuse
    rf'"\\u" [0-9a-cA-CefEF] {_HEX} {_HEX} {_HEX}',
    rf'"\\u" [dD] [0-7] {_HEX} {_HEX}',
    rf'"\\u" [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F] {_HEX} {_HEX}',
)
_KEYWORDS = ("pattern", "format", "minLength", "maxLength")


class StringWriter:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._regular = RegularWriter(rules, quoted=True)
        self._rest = rules.reserve()  # any characters, and the closing quote
        rules.define(self._rest, [_QUOTE, *(f"{way} {self._rest}" for way in (_RAW, _ESCAPE, *_UNICODE_ESCAPES))])

    def write(self, case: Case, further: Sequence[Expression] = ()) -> str:
        conditions = [condition for condition in (*_conditions(case), *further) if condition != ANYTHING]
        low, high = case.counts("Length")
        if not conditions and high == math.inf:
            return f"{_QUOTE} {self._after(low, self._rest)}"
        if not conditions and max(low, LONG) <= high:
            return self._prose(low, int(high))
        try:
            return self._regular.write(conditions, low, high)
        except Unenforceable as error:
            for node in case.having(*_KEYWORDS):
                raise node.refuse("` with `".join(key for key in _KEYWORDS if key in node.keywords), error) from None
            raise

    def _prose(self, low: int, high: int) -> str:
        """xgrammar counts the characters as written, so an escape uses up two. It lets one that has begun end."""
        body = self._rules.reserve()
        self._rules.define(body, ['""', f"{_RAW} {body}", f"{_ESCAPE} {body}"])
        body = self._after(low, body)
        return f"{_QUOTE} {self._rules.add(body, attributes=f'[max_chars={high}]')} {_QUOTE}"

    def _after(self, count: int, rest: str) -> str:
        """`count` characters, and then `rest`. Many are quick to compile only if none is an escape."""
        if count > FEW_WIDE_STATES:
            return f"{counted(_RAW, count, count)} {rest}"
        for _ in range(count):
            rest = self._rules.add(f"{_RAW} {rest}", f"{_ESCAPE} {rest}")
        return rest


def read_pattern(node: Node, keyword: str, pattern: str, generous: bool = False) -> Expression:
    try:
        return search(pattern, generous)
    except Unenforceable as error:
        raise node.refuse(keyword, error) from None


def _conditions(case: Case) -> list[Expression]:
    conditions = [read_pattern(node, "pattern", node.keywords["pattern"]) for node in case.having("pattern")]
    for node in case.having("format"):
        name = node.keywords["format"]
        if name in FORMATS:
            conditions.append(whole_match(FORMATS[name]))
        elif "pattern" not in node.keywords:  # zod names its own formats, and defines each by the pattern beside it
            raise node.refuse("format", f"{name!r} is not one of {', '.join(FORMATS)}")
    if (constants := case.constants()) is not None:
        return [either(*(text(value) for value in constants if isinstance(value, str)))]
    return conditions
