"""Terminals for JSON strings: values, and the names of an object's further members."""

import math

from engine.grammar.lark import NOTHING, Rules, Unenforceable
from engine.grammar.pattern import Patterns
from engine.grammar.probe import Probe
from engine.grammar.schema.case import Case
from engine.grammar.schema.formats import BEYOND_GRAMMARS, FORMATS
from engine.grammar.schema.layout import Layout
from engine.grammar.schema.node import Node

_HEX = "[0-9a-fA-F]"
_CHARACTER = (  # in any spelling, but for a lone surrogate, which strict parsers refuse
    rf'[^"\\\x00-\x1f]|\\["\\\x2fbfnrt]|\\u([0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)


class StringWriter:
    def __init__(self, rules: Rules, probe: Probe, layout: Layout) -> None:
        self._rules = rules
        self._probe = probe
        self._layout = layout
        self.patterns = Patterns(rules, probe, quoted=layout.escapes)
        self._read: dict[tuple[str, str, bool], str] = {}

    def write(self, case: Case) -> str:
        """The string with its quotes."""
        return self._quoted(self.body(case))

    def key(self, case: Case, within: str | None) -> str:
        """What precedes the value of a member that the schema does not name."""
        rules, layout, body = self._rules, self._layout, self.body(case, within)
        before, after = map(rules.literal, layout.around_key)
        quoted = self._quoted(body)
        if layout.bare_key is None:
            return quoted if quoted == NOTHING else f"{quoted} {after}"
        bare = self._probe.settled(rules.both(body, rules.regex(layout.bare_key)))
        return rules.add(rules.concat(before, bare, after), f"{quoted} {after}")

    def before(self, end: str, body: str) -> str:
        """Those texts of `body` that do not hold `end`."""
        return self._probe.settled(self._rules.both(body, self.patterns.avoiding([end])))

    def body(self, case: Case, within: str | None = None) -> str:
        """What stands between the quotes. `within` is a further terminal for it."""
        rules, (low, high) = self._rules, case.counts("Length")
        if (constants := case.constants) is not None:
            listed = rules.either(*(self.patterns.text(value) for value in constants if isinstance(value, str)))
            return self._probe.settled(rules.both(listed, within or listed))
        body = within
        if low or high < math.inf:
            body = rules.both(*filter(None, [body, rules.repeat(self.patterns.character, low, high)]))
        length_alone = body
        for keyword in ("pattern", "format"):
            for node in case.having(keyword):
                try:
                    if condition := self._condition(node, keyword):
                        body = self._probe.settled(rules.both(condition, body or condition))
                except Unenforceable as error:
                    node.waive(keyword, error)
        if body == length_alone and within is None:
            return rules.repeat(rules.regex(_CHARACTER) if self._layout.escapes else self.patterns.character, low, high)
        return self._probe.settled(body or NOTHING)

    def matching(self, pattern: str, generous: bool = False) -> str:
        """Texts in which the pattern matches. Raises `Unenforceable`."""
        if (key := ("pattern", pattern, generous)) not in self._read:
            self._read[key] = self._probe.settled(self.patterns.search(pattern, generous))
        return self._read[key]

    def _condition(self, node: Node, keyword: str) -> str | None:
        value = node.keywords[keyword]
        if keyword == "pattern":
            return self.matching(value)
        if value in BEYOND_GRAMMARS and "pattern" not in node.keywords:
            raise Unenforceable(f"no grammar describes {value!r}")
        if value in FORMATS and (keyword, value, False) not in self._read:
            self._read[keyword, value, False] = self.patterns.whole_match(FORMATS[value])
        return self._read.get((keyword, value, False))  # by the standard, a format that nobody defines is a note

    def _quoted(self, body: str) -> str:
        if (quote := self._layout.quote) is None:
            return NOTHING
        mark = self._rules.literal(quote)
        return self._rules.concat(mark, body if self._layout.escapes else self.before(quote, body), mark)
