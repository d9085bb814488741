"""From a regular expression to a terminal. Python's own parser reads it, and look-aheads become intersections.

Dialects disagree beyond ASCII: `\\d` may or may not match `٣`. What is written here matches in JavaScript's, which
JSON Schema names, and in Python's. A *generous* reading matches in either, and serves to build complements.
"""

import json
import math
import re
import warnings
from collections.abc import Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from engine.grammar.lark import EMPTY, NOTHING, Rules, Unenforceable, escaped
from engine.grammar.probe import Probe

_Items = Sequence[tuple[Any, Any]]  # the parser's operations, each with its argument

_FOREIGN = re.compile(
    r"(?P<property>\\[pP](?:\{[\w =:^-]+\}|[A-Z]))|\\[ux]\{(?P<code>[0-9a-fA-F]{1,6})\}|(?P<end>\\z)|\\."
    r"|\A\^(?P<flags>\(\?[a-z]+\))"
)
_JAVASCRIPT = re.compile(r"\\.|(?P<set>\[(?:\\.|[^\]\\])*\])|(?P<named_group>\(\?<\w+>)")
_HYPHEN_AFTER_CLASS = re.compile("(\\\\[dswDSW]|[\udb80-\udbff])-|\\\\.")
_FIRST_STAND_IN = 0xDB80  # Python's parser lacks `\p{…}`, so each passes through it as a surrogate, which no text holds
_NEEDS_ESCAPE = frozenset([*range(0x20), *b'"\\'])  # in a JSON string
_CATEGORIES = {  # in JavaScript, and in Python
    "CATEGORY_DIGIT": ("[0-9]", r"[\d]"),
    "CATEGORY_WORD": ("[0-9A-Za-z_]", r"[\p{L}\p{N}_]"),
    "CATEGORY_SPACE": (r"[\s\x{feff}&&[^\x85]]", r"[\s\x1c-\x1f]"),
}
_UNSUPPORTED = {
    "AT": "a word boundary, or an anchor in the middle or in a repetition",
    "ASSERT": "a look-behind, or a look-ahead in a repetition",
    "ASSERT_NOT": "a look-behind, or a look-ahead in a repetition",
    "GROUPREF": "a back-reference",
}


class _Mode(NamedTuple):
    flags: int
    generous: bool
    properties: list[str]

    def negated(self) -> "_Mode":
        return self._replace(generous=not self.generous)

    def within(self, added: int, removed: int) -> "_Mode":
        return self._replace(flags=(self.flags | added) & ~removed)


class Patterns:
    """With `quoted`, terminals match the inside of a JSON string, in which each character has one spelling."""

    def __init__(self, rules: Rules, probe: Probe, quoted: bool) -> None:
        self._rules = rules
        self._probe = probe
        self._quoted = quoted
        self.character = rules.regex(self._spelled(r"[\s\S]"))
        self.anything = rules.repeat(self.character, 0, math.inf)

    def text(self, text: str) -> str:
        return self._rules.literal(self._written(text))

    def avoiding(self, texts: Sequence[str]) -> str:
        """Texts that hold none of these."""
        held = self._rules.concat(self.anything, self._rules.either(*map(self.text, texts)), self.anything)
        return self._rules.without(self.anything, held)

    def extended(self, terminal: str, by: str | None = None) -> str:
        """The terminal's texts, then a character or a text of `by`, then anything."""
        return self._rules.concat(terminal, by or self.character, self.anything)

    def whole_match(self, pattern: str) -> str:
        """Texts that the pattern matches from start to end."""
        items, mode = _parse(pattern, generous=False)
        return self._sequence(items, EMPTY, True, mode)

    def search(self, pattern: str, generous: bool = False) -> str:
        """Texts with a match anywhere, as JSON Schema means it."""
        items, mode = _parse(pattern, generous)
        first, later = (self._sequence(items, self.anything, at_start, mode) for at_start in (True, False))
        if first == later:
            return self._rules.concat(self.anything, later)
        return self._rules.either(first, self._rules.concat(self.character, self.anything, later))

    def finds(self, pattern: str, text: str) -> bool:
        try:
            return re.search(pattern, text) is not None
        except re.error:
            return self._probe.matches(self.search(pattern), self._written(text))

    def _written(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)[1:-1] if self._quoted else text

    def _sequence(self, items: _Items, rest: str, at_start: bool | None, mode: _Mode) -> str:
        """`items`, then `rest`, of which anchors and look-aheads speak too. `at_start` is None where it is unknown."""
        first = next((i for i, (op, _) in enumerate(items) if not str(op).startswith(("AT", "ASSERT"))), len(items))
        end = len(items)
        for index in reversed([index for index, item in enumerate(items) if _asserts([item])]):
            rest = self._rules.concat(self._rules.regex(self._plain(items[index + 1 : end], mode)), rest)
            rest = self._assertion(*items[index], rest, None if at_start and index > first else at_start, mode)
            end = index
        return self._rules.concat(self._rules.regex(self._plain(items[:end], mode)), rest)

    def _assertion(self, operation: Any, argument: Any, rest: str, at_start: bool | None, mode: _Mode) -> str:
        rules = self._rules
        match str(operation), argument:
            case "AT", _parser.AT_BEGINNING | _parser.AT_END if mode.flags & re.MULTILINE:
                raise Unenforceable("it uses anchors under the flag `m`")
            case "AT", _parser.AT_BEGINNING | _parser.AT_BEGINNING_STRING if at_start is not None:
                return rest if at_start else NOTHING
            case "AT", _parser.AT_END | _parser.AT_END_STRING:
                return EMPTY if rest in (EMPTY, self.anything) or self._probe.matches(rest, "") else NOTHING
            case "ASSERT", (1, items):
                return rules.both(rest, self._sequence(items, self.anything, at_start, mode))
            case "ASSERT_NOT", (1, items):
                return rules.without(rest, self._sequence(items, self.anything, at_start, mode.negated()))
            case "SUBPATTERN", (_, added, removed, items):
                return self._sequence(items, rest, at_start, mode.within(added, removed))
            case "BRANCH", (_, options):
                return rules.either(*(self._sequence(items, rest, at_start, mode) for items in options))
            case "MAX_REPEAT" | "MIN_REPEAT", (0, 1, items):
                return rules.either(rest, self._sequence(items, rest, at_start, mode))
        return rules.concat(rules.regex(self._item(operation, argument, mode)), rest)

    def _plain(self, items: _Items, mode: _Mode) -> str:
        return "".join(self._item(operation, argument, mode) for operation, argument in items)

    def _item(self, operation: Any, argument: Any, mode: _Mode) -> str:
        match str(operation), argument:
            case "LITERAL", code if code < 0xD800 and not mode.flags & re.IGNORECASE:
                return escaped(self._written(chr(code)))
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN", _:
                sets = dict.fromkeys(_set(operation, argument, mode, python) for python in (False, True))
                characters = f"[{('' if mode.generous else '&&').join(sets)}]"
                return self._spelled(characters, "i" if mode.flags & re.IGNORECASE else "")
            case "SUBPATTERN", (_, added, removed, items):
                return self._plain(items, mode.within(added, removed))
            case "BRANCH", (_, options):
                return f"(?:{'|'.join(self._plain(items, mode) for items in options)})"
            case "MAX_REPEAT" | "MIN_REPEAT", (low, high, items):
                return f"(?:{self._plain(items, mode)}){{{low},{'' if high is _parser.MAXREPEAT else high}}}"
            case "FAILURE", _:
                return r"[^\s\S]"
        raise Unenforceable(f"it uses {_UNSUPPORTED.get(str(operation), 'a conditional, atomic or possessive group')}")

    def _spelled(self, characters: str, flags: str = "") -> str:
        """One character of a set."""
        special = self._probe.first_bytes(self._rules.regex(characters)) & _NEEDS_ESCAPE if self._quoted else ()
        if not special:
            return f"(?{flags}:{characters})"
        escapes = "|".join(escaped(self._written(chr(code))) for code in sorted(special))
        return rf'(?:(?{flags}:[{characters}&&[^"\\\x00-\x1f]])|{escapes})'


def _parse(pattern: str, generous: bool) -> tuple[_Items, _Mode]:
    properties: list[str] = []

    def as_python(found: re.Match[str]) -> str:
        if name := found["property"]:
            if name not in properties:
                properties.append(name)
            return chr(_FIRST_STAND_IN + properties.index(name))
        if found["code"]:
            return f"\\U{found['code']:0>8}"
        return r"\Z" if found["end"] else found["flags"] + "^" if found["flags"] else found[0]

    try:
        with warnings.catch_warnings(action="ignore"):
            items = _parser.parse(_JAVASCRIPT.sub(_from_javascript, _FOREIGN.sub(as_python, pattern)))
    except (re.error, OverflowError) as error:
        reason = str(error).encode(errors="replace").decode()
        raise Unenforceable(f"it is not a regular expression that the server reads ({reason})") from None
    return items, _Mode(items.state.flags, generous, properties)


def _from_javascript(found: re.Match[str]) -> str:
    r"""JavaScript names a group `(?<name>`, reads the hyphen of `[\w-.]` as itself, and `[^]` as any character."""
    if found["set"] == "[^]" and "]" not in found.string[found.end() :].split("[")[0]:
        return r"[\s\S]"
    if found["set"]:
        return _HYPHEN_AFTER_CLASS.sub(lambda part: rf"{part[1]}\-" if part[1] else part[0], found[0])
    return "(" if found["named_group"] else found[0]


def _asserts(items: _Items) -> bool:
    """Whether an anchor or a look-around stands anywhere in `items`."""
    for operation, argument in items:
        name = str(operation)
        nested = argument[1] if name == "BRANCH" else [argument[-1]] if name.endswith(("PATTERN", "REPEAT")) else []
        if name in ("AT", "ASSERT", "ASSERT_NOT") or any(map(_asserts, nested)):
            return True
    return False


def _set(operation: Any, argument: Any, mode: _Mode, python: bool) -> str:
    """A set of characters as one dialect reads it, in the syntax of Rust's regex crate, where sets nest."""
    match str(operation), argument:
        case "LITERAL", code if 0 <= code - _FIRST_STAND_IN < len(mode.properties):
            return f"[{mode.properties[code - _FIRST_STAND_IN]}]"
        case "LITERAL", code:
            return character_range(code, code)
        case "NOT_LITERAL", code:
            return f"[^{_set('LITERAL', code, mode, python)}]"
        case "RANGE", (low, high):
            return character_range(low, high)
        case "ANY", _:
            return r"[\s\S]" if mode.flags & re.DOTALL else r"[^\n]" if python else r"[^\n\r\x{2028}\x{2029}]"
        case "IN", [(_parser.NEGATE, _), *members]:
            return f"[^{_set(operation, members, mode, python)}]"
        case "IN", members:
            return f"[{''.join(_set(kind, member, mode, python) for kind, member in members)}]"
    name = str(argument)
    if "NOT_" in name:
        return f"[^{_set(operation, name.replace('NOT_', ''), mode, python)}]"
    return f"[{_CATEGORIES[name][False]}&&[[:ascii:]]]" if mode.flags & re.ASCII else _CATEGORIES[name][python]


def character_range(low: int, high: int) -> str:
    """The set of these code points, less the surrogates."""
    low, high = 0xE000 if 0xD800 <= low < 0xE000 else low, 0xD7FF if 0xD800 <= high < 0xE000 else min(high, 0x10FFFF)
    return f"[{escaped(chr(low))}-{escaped(chr(high))}]" if low <= high else r"[^\s\S]"
