"""Reads a regular expression, with Python's own parser.

Dialects disagree beyond ASCII: `\\d` may or may not match `٣`. What is read here matches in all of them.
"""

import math
import re
import warnings
from collections.abc import Sequence
from functools import cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from engine.grammar.ebnf import Unenforceable
from engine.grammar.regular.expression import (
    ANYTHING,
    CODE_POINTS,
    EMPTY,
    NOTHING,
    Chars,
    Expression,
    both,
    complement,
    concat,
    either,
    repeat,
)

_Items = Sequence[tuple[Any, Any]]  # the parser's operations, each with its argument

_JAVASCRIPT = re.compile(r"\\.|(?P<set>\[(?:\\.|[^\]\\])*\])|(?P<named_group>\(\?<\w+>)")
_HYPHEN_AFTER_CLASS = re.compile(r"(\\[dswDSW])-|\\.")
_SURROGATES = Chars(((0xD800, 0xE000),))
_UNSUPPORTED = {
    "AT": "a word boundary, or an anchor in the middle or in a repetition",
    "ASSERT": "a look-behind, or a look-ahead in a repetition",
    "ASSERT_NOT": "a look-behind, or a look-ahead in a repetition",
    "GROUPREF": "a back-reference",
    "SUBPATTERN": "inline flags",
}


def whole_match(pattern: str) -> Expression:
    """Texts that the pattern matches from start to end."""
    return _sequence(_parse(pattern), EMPTY, at_start=True, generous=False)


def search(pattern: str, generous: bool = False) -> Expression:
    """Texts with a match anywhere, as JSON Schema means it. `generous` errs the other way, for a complement."""
    options = []
    items = _parse(pattern)
    for option in items[0][1][1] if [str(operation) for operation, _ in items] == ["BRANCH"] else [items]:
        anchored = _sequence(option, ANYTHING, at_start=True, generous=generous)
        options.append(anchored if _has(option, "AT_BEGINNING") else concat(ANYTHING, anchored))
    return either(*options)


def _parse(pattern: str) -> _Items:
    try:
        with warnings.catch_warnings(action="ignore"):
            items = _parser.parse(_JAVASCRIPT.sub(_as_python, pattern))
    except (re.error, OverflowError) as error:
        raise Unenforceable(f"it is not a regular expression that the server reads ({error})") from None
    if items.state.flags != re.UNICODE:
        raise Unenforceable("it uses inline flags")
    return items


def _as_python(found: re.Match[str]) -> str:
    r"""JavaScript names a group `(?<name>`, and reads the hyphen of `[\w-.]` as itself."""
    if found["set"]:
        return _HYPHEN_AFTER_CLASS.sub(lambda part: rf"{part[1]}\-" if part[1] else part[0], found[0])
    return "(" if found["named_group"] else found[0]


def _has(items: _Items, *prefixes: str) -> bool:
    """Whether an operation or anchor with such a name stands anywhere in `items`."""
    for operation, argument in items:
        name = str(argument if operation is _parser.AT else operation)
        nested = argument[1] if name == "BRANCH" else [argument[-1]] if name.endswith(("PATTERN", "REPEAT")) else []
        if name.startswith(prefixes) or any(_has(inner, *prefixes) for inner in nested):
            return True
    return False


def _sequence(items: _Items, rest: Expression | None, at_start: bool, generous: bool) -> Expression:
    """`items`, then `rest`. Anchors and look-aheads speak of `rest`, which inside a repetition is unknown: None."""
    following = EMPTY if rest is None else rest
    first = next((i for i, (op, _) in enumerate(items) if not str(op).startswith(("AT", "ASSERT"))), len(items))
    for index, item in reversed(list(enumerate(items))):
        if rest is not None and _has([item], "AT_", "ASSERT"):
            following = _assertion(*item, following, at_start and index <= first, generous)
        else:
            following = concat(_plain(*item, generous), following)
    return following


def _assertion(operation: Any, argument: Any, rest: Expression, at_start: bool, generous: bool) -> Expression:
    match str(operation), argument:
        case "AT", _parser.AT_BEGINNING | _parser.AT_BEGINNING_STRING if at_start:
            return rest
        case "AT", _parser.AT_END | _parser.AT_END_STRING:
            return both(rest, EMPTY)
        case "ASSERT", (1, items):
            return both(rest, _sequence(items, ANYTHING, at_start, generous))
        case "ASSERT_NOT", (1, items):
            return both(rest, complement(_sequence(items, ANYTHING, at_start, not generous)))
        case "SUBPATTERN", (_, 0, 0, items):
            return _sequence(items, rest, at_start, generous)
        case "BRANCH", (_, options):
            return either(*(_sequence(items, rest, at_start, generous) for items in options))
        case "MAX_REPEAT" | "MIN_REPEAT", (0, 1, items):
            return either(rest, _sequence(items, rest, at_start, generous))
    return concat(_plain(operation, argument, generous), rest)


def _plain(operation: Any, argument: Any, generous: bool) -> Expression:
    match str(operation), argument:
        case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN", _:
            return _chars(operation, argument, generous)
        case "SUBPATTERN", (_, 0, 0, items):
            return _sequence(items, None, False, generous)
        case "BRANCH", (_, options):
            return either(*(_sequence(items, None, False, generous) for items in options))
        case "MAX_REPEAT" | "MIN_REPEAT", (low, high, items):
            return repeat(_sequence(items, None, False, generous), low, math.inf if high is _parser.MAXREPEAT else high)
    raise Unenforceable(f"it uses {_UNSUPPORTED.get(str(operation), 'a conditional, atomic or possessive group')}")


def _chars(operation: Any, argument: Any, generous: bool) -> Chars:
    match str(operation), argument:
        case "LITERAL", code:
            return Chars.of(chr(code)) & ~_SURROGATES
        case "NOT_LITERAL", code:
            return ~Chars.of(chr(code))
        case "RANGE", (low, high):
            return Chars(((low, high + 1),)) & ~_SURROGATES
        case "ANY", _:
            return ~Chars.of("\n" if generous else "\n\r\u2028\u2029")
        case "IN", [(_parser.NEGATE, _), *members]:
            return ~_chars(operation, members, not generous)
        case "IN", members:
            return Chars.spanning(span for kind, member in members for span in _chars(kind, member, generous).ranges)
    name = str(argument)
    return ~_category(name.replace("NOT_", ""), not generous) if "NOT_" in name else _category(name, generous)


@cache
def _category(name: str, generous: bool) -> Chars:
    escape = {"CATEGORY_DIGIT": r"\d+", "CATEGORY_SPACE": r"\s+", "CATEGORY_WORD": r"\w+"}[name]
    everything = "".join(map(chr, range(CODE_POINTS if generous and name != "CATEGORY_WORD" else 128)))
    found = Chars.spanning(run.span() for run in re.finditer(escape, everything, 0 if generous else re.ASCII))
    beyond = {"CATEGORY_SPACE": Chars.of("\ufeff"), "CATEGORY_WORD": Chars(((128, CODE_POINTS),))}
    return found | beyond.get(name, NOTHING) if generous else found
