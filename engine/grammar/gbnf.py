"""From GBNF to rules. xgrammar reads the text, and hands over each rule as a flat choice of sequences.

GBNF has no lexer, so a grammar that is regular becomes one terminal, and in any other each character is a terminal.
Either way no greedy match can cut a text in the wrong place.
"""

import json
import math
import re
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import xgrammar

from engine.grammar.lark import EMPTY, NOTHING, Rules, Unenforceable, counted
from engine.grammar.pattern import Patterns, character_range

# xgrammar's kinds of expression
_BYTES, _SET, _SET_STAR, _EMPTY, _RULE, _SEQUENCE, _CHOICE, _DISPATCH, _REPEAT, _TOKEN, _NOT_TOKEN = range(11)
_REGEX, _SUBSTRING = 12, 13
_SOURCE_LOCATION = re.compile(r"\[[\d:]+\] \S+:\d+: ")
_OF_LLAMA_CPP = re.compile(
    r""" "(?:\\.|[^"\\])*" | \[(?:\\.|[^\]\\])*\] | \#[^\n]* | (?P<dot> (?<![\w.-]) \. (?![\w.-]) )
        | (?P<opening> (?: ::= | \( ) (?= (?:\s|\#[^\n]*+)* \| )
                     | \| (?= (?:\s|\#[^\n]*+)* (?: [|)] | \Z | [\w.-]+ \s* ::= ) ) )""",
    re.VERBOSE,
)
_MOST_ALTERNATIVES = 256  # that a rule may grow to while its recursion is turned into a loop


class _Element(NamedTuple):
    symbol: int | str  # a rule's number, or a name in `Rules`
    low: int = 1
    high: float = 1


_Body = list[tuple[_Element, ...]]


class Gbnf:
    """`symbol` is a terminal if the grammar is regular, and else a rule. `tokens` are the ids that it names."""

    def __init__(self, text: str, rules: Rules, patterns: Patterns) -> None:
        self._rules = rules
        self._patterns = patterns
        self.tokens: set[int] = set()
        grammar = _read(text)
        self._data, self._offsets = grammar["grammar_expr_data"], grammar["grammar_expr_indptr"]
        self._names: list[str] = []
        self._longest: dict[int, float] = {}  # of the rules with options, each of which becomes a terminal
        self._lazy: set[int] = set()
        self._bodies: dict[int, _Body] = {}
        for number, (name, body, _, _, max_tokens, max_chars, _, lazy, _) in enumerate(grammar["rules"]):
            if max_tokens >= 0:
                raise Unenforceable("`max_tokens` on a grammar's rule is not supported.")
            if max_chars >= 0 or lazy:
                self._longest[number] = max_chars if max_chars >= 0 else math.inf
            if lazy:
                self._lazy.add(number)
            self._names.append(name)
            self._bodies[number] = self._body(number, body)
        root = grammar["root_rule_id"]
        self._keep_reachable(root)
        self._check_ends(root)
        self._make_loops()
        self._keep_reachable(root)
        self._terminals: dict[int, str] = {}
        self.symbol = self._terminal(root) or self._as_rules(root)

    def _expression(self, number: int) -> tuple[int, list[int]]:
        start = self._offsets[number]
        return self._data[start], self._data[start + 2 : start + 2 + self._data[start + 1]]

    def _body(self, rule: int, number: int) -> _Body:
        kind, data = self._expression(number)
        if kind == _DISPATCH:
            *pairs, loops, excluded = data
            markers = [_text(self._expression(each)[1]) for each in pairs[::2] + self._expression(excluded)[1]]
            free, again = self._patterns.avoiding(markers), (_Element(rule),) * loops
            heads = (self._rules.concat(free, self._rules.literal(marker)) for marker in markers)
            calls = [(_Element(head), _Element(body), *again) for head, body in zip(heads, pairs[1::2], strict=False)]
            return [*calls, (_Element(free),)]
        return [self._elements(each) for each in (data if kind == _CHOICE else [number])]

    def _elements(self, number: int) -> tuple[_Element, ...]:
        kind, data = self._expression(number)
        if kind in (_SEQUENCE, _EMPTY):
            return tuple(element for part in data for element in self._elements(part))
        if kind == _BYTES:
            return tuple(_Element(self._rules.literal(character)) for character in _text(data))
        if kind in (_SET, _SET_STAR):
            ranges = "".join(map(character_range, data[1::2], data[2::2])) or r"[^\s\S]"
            symbol = self._rules.regex(f"[{'^' * data[0]}{ranges}]") if data[0] or data[1:] else NOTHING
            return (_Element(symbol) if kind == _SET else _Element(symbol, 0, math.inf),)
        if kind == _RULE:
            return (_Element(data[0]),)
        if kind == _REPEAT:
            return (_Element(data[0], data[1], math.inf if data[2] < 0 else data[2]),)
        if kind in (_TOKEN, _NOT_TOKEN):
            self.tokens.update(data if kind == _TOKEN else ())
            return (_Element(self._rules.tokens(data, negated=kind == _NOT_TOKEN)),)
        if kind == _REGEX:
            terminal = self._patterns.whole_match(_text(data[1:]))
            in_string = self._rules.regex(r'[^"\\\x00-\x1f]*') if data[0] else terminal
            return (_Element(self._rules.both(terminal, in_string)),)
        if kind == _SUBSTRING:
            runs, at = [EMPTY], 0  # of chunks, by the one that they end with
            while at < len(data):
                chunk, at = _text(data[at + 1 : at + 1 + data[at]]), at + 1 + data[at]
                runs.append(self._rules.concat(self._rules.either(EMPTY, runs[-1]), self._rules.literal(chunk)))
            return (_Element(self._rules.either(*runs)),)
        raise Unenforceable("The macro `TokenTagDispatch` is not supported; use a structural tag.")

    def _uses(self, rule: int) -> set[int]:
        return {each.symbol for run in self._bodies[rule] for each in run if isinstance(each.symbol, int)}

    def _reach(self, root: int) -> set[int]:
        seen, wanted = {root}, [root]
        for rule in wanted:
            wanted += self._uses(rule) - seen
            seen.update(self._uses(rule))
        return seen

    def _keep_reachable(self, root: int) -> None:
        self._bodies = {rule: self._bodies[rule] for rule in sorted(self._reach(root))}

    def _check_ends(self, root: int) -> None:
        names = self._define({})
        dead = self._rules.dead_ends(names[root])
        if dead_ends := [f"`{self._names[rule]}`" for rule, name in names.items() if name in dead]:
            raise Unenforceable(f"The grammar has rules that can never end: {', '.join(dead_ends[:5])}.")

    def _make_loops(self) -> None:
        """Recursion at a rule's end becomes a loop, since it would cost the parser more with every turn."""
        for rule in reversed(list(self._bodies)):
            body = self._bodies[rule]
            for _ in range(3):  # xgrammar gives each group a rule, so the way back may lead through some
                unfolded = [longer for run in body for longer in self._unfolded(run, rule)]
                body = unfolded if len(unfolded) <= _MOST_ALTERNATIVES else body
            own = _Element(rule)
            if rule in self._longest or any(own in run[1:-1] or run[:1] == run[1:][-1:] == (own,) for run in body):
                continue
            before = [run[:-1] for run in body if run[-1:] == (own,)]
            after = [run[1:] for run in body if run[:1] == (own,)]
            if before or after:
                middle = [run for run in body if own not in run]
                parts = [(before, 0, math.inf), (middle, 1, 1), (after, 0, math.inf)]
                self._bodies[rule] = [tuple(_Element(self._new(runs), low, high) for runs, low, high in parts if runs)]

    def _unfolded(self, run: tuple[_Element, ...], rule: int) -> _Body:
        """`run` with its last rule written out, if that leads back to `rule` at its own end."""
        if run and isinstance(last := run[-1].symbol, int) and run[-1] == _Element(last) and last != rule:
            ends = {last}
            for _ in range(3):
                tails = (each[-1].symbol for end in ends for each in self._bodies[end] if each)
                ends = ends | {tail for tail in tails if isinstance(tail, int)}
            if rule in ends and last not in self._longest:
                return [run[:-1] + rest for rest in self._bodies[last]]
        return [run]

    def _new(self, body: _Body) -> int:
        self._names.append("")
        self._bodies[len(self._names) - 1] = body
        return len(self._names) - 1

    def _terminal(self, root: int) -> str | None:
        """The rule as one terminal, unless it is recursive or names tokens."""
        rules = self._rules
        try:
            order = list(TopologicalSorter({rule: self._uses(rule) for rule in self._reach(root)}).static_order())
        except CycleError:
            return None
        for rule in order:
            options = []
            for run in self._bodies[rule]:
                parts = []
                for symbol, low, high in run:
                    if isinstance(symbol, str) and symbol.startswith("r"):
                        return None
                    parts.append(
                        rules.repeat(symbol if isinstance(symbol, str) else self._terminals[symbol], low, high)
                    )
                options.append(rules.concat(*parts))
            terminal = rules.either(*options)
            if rule in self._longest:
                terminal = rules.both(terminal, rules.repeat(self._patterns.character, 0, self._longest[rule]))
            if rule in self._lazy:
                terminal = rules.without(terminal, self._patterns.extended(terminal))
            self._terminals[rule] = terminal
        return self._terminals[root]

    def _as_rules(self, root: int) -> str:
        limited = {rule: self._terminal(rule) for rule in self._longest if rule in self._bodies}
        if None in limited.values():
            raise Unenforceable("`max_chars` or `lazy` on a recursive rule is not supported.")
        return self._define({rule: terminal for rule, terminal in limited.items() if terminal})[root]

    def _define(self, given: dict[int, str]) -> dict[int, str]:
        names = {rule: self._rules.reserve() for rule in self._bodies}

        def spelled(element: _Element) -> str:
            symbol, low, high = element
            return counted(symbol if isinstance(symbol, str) else names[symbol], low, high)

        for rule, body in self._bodies.items():
            self._rules.define(
                names[rule], [given[rule]] if rule in given else (" ".join(map(spelled, run)) for run in body)
            )
        return names


def _text(data: list[int]) -> str:
    return bytes(byte & 0xFF for byte in data).decode(errors="ignore")


def _read(text: str) -> dict[str, Any]:
    """llama.cpp's grammars have empty alternatives and `.`, which xgrammar takes only spelled out."""
    spellings = {"opening": r'\g<0> ""', "dot": r"[\\x00-\\U0010FFFF]", None: r"\g<0>"}
    text = _OF_LLAMA_CPP.sub(lambda found: found.expand(spellings[found.lastgroup]), text)
    try:
        return json.loads(xgrammar.Grammar.from_ebnf(text).serialize_json())
    except (RuntimeError, ValueError) as error:
        if "bad_alloc" in str(error):
            raise MemoryError from None
        raise Unenforceable(f"The grammar is not valid: {_SOURCE_LOCATION.sub('', str(error)).strip()[:500]}") from None
