"""Writing a grammar in llguidance's Lark.

A *terminal* is a regular expression, which may hold intersections and complements. llguidance builds its automaton
only as far as the text goes, so a pattern, a format and a length cost nothing to combine. A *rule* is context-free.

Its lexer is greedy, and never goes back: of the terminals that rules allow at one place, only the longest match
counts. Whoever writes rules must therefore use terminals that cannot run on into what follows another.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

NOTHING, EMPTY = "T0", "T1"
HEADER = '%llguidance {"no_forcing": true}\n'  # or a mask would allow only one tokenization of forced text

_STAGE = 100  # rules
_SYMBOL = re.compile(r"([rT]\d+)(\{\d+,\d*\}|::\S+)?")


class Unenforceable(Exception):
    """A constraint is wrong, or a grammar cannot hold the output to it. The message is for the user."""


def counted(symbol: str, low: int, high: float) -> str:
    if low == high == 1:
        return symbol
    return f"{symbol}{{{low},{'' if high == math.inf else int(high)}}}" if high else ""


def guarded(alternative: str, condition: str, needs: Iterable[str] = ()) -> str:
    """An alternative of a parametric rule. The condition can only come to hold if each of `needs` matches some text."""
    return f"{alternative} %if {condition} %needs {' '.join(needs)}"


def by_start(items: Iterable[Item], text_of: Callable[[Item], str]) -> Iterator[tuple[str, list[Item]]]:
    """Groups the items by their texts' first character. Each group comes with the start that all its texts share."""
    groups: defaultdict[str, list[Item]] = defaultdict(list)
    for item in items:
        groups[text_of(item)[:1]].append(item)
    for group in groups.values():
        yield os.path.commonprefix(list(map(text_of, group))), group  # noqa: RUF071


def escaped(text: str) -> str:
    """A regular expression for exactly this text."""
    return "".join(each if each.isascii() and each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


class Rules:
    """A grammar being written. Equal definitions share a name. An alternative is a run of names, perhaps `counted`."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._leaves = {NOTHING: r"/[^\s\S]/", EMPTY: '""'}  # definitions that name nothing else
        self._compounds: dict[str, str] = {}  # terminals made of terminals
        self._alternatives: dict[str, list[str]] = {}
        self._parametric: set[str] = set()

    def regex(self, source: str) -> str:
        """`source` is in the syntax of Rust's regex crate, and holds no bare slash or line break."""
        return self._name("T", self._leaves, f"/{source}/") if source else EMPTY

    def literal(self, text: str) -> str:
        return (
            self._name("T", self._leaves, json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f"))
            if text
            else EMPTY
        )

    def one_of(self, texts: Iterable[str]) -> str:
        """As a trie, so that its automaton's states stay small."""
        branches = []
        for shared, group in by_start(dict.fromkeys(texts), str):
            rest = self.one_of(text[len(shared) :] for text in group) if len(group) > 1 else EMPTY
            branches.append(self.concat(self.literal(shared), rest))
        return self.either(*branches)

    def concat(self, *terminals: str) -> str:
        return NOTHING if NOTHING in terminals else self._join(" ", [t for t in terminals if t != EMPTY], EMPTY)

    def either(self, *terminals: str) -> str:
        return self._join(" | ", [each for each in dict.fromkeys(terminals) if each != NOTHING], NOTHING)

    def both(self, *terminals: str) -> str:
        return NOTHING if NOTHING in terminals else self._join(" & ", list(dict.fromkeys(terminals)), NOTHING)

    def without(self, terminal: str, excluded: str) -> str:
        return terminal if NOTHING in (terminal, excluded) else self._compound(f"{terminal} & ~{excluded}")

    def repeat(self, terminal: str, low: int, high: float) -> str:
        if low > high or (terminal == NOTHING and low):
            return NOTHING
        if low == high == 1:
            return terminal
        return EMPTY if not high or terminal in (NOTHING, EMPTY) else self._compound(counted(terminal, low, high))

    def foreign(self, definition: str) -> str:
        """A rule that llguidance expands itself: a `%json` schema or a nested `%lark` grammar."""
        return self._name("r", self._leaves, definition)

    def tokens(self, ids: Iterable[int], negated: bool = False) -> str:
        """A rule for one token of these, or for one of all others."""
        listed = ",".join(map(str, sorted(set(ids))))
        if not listed:
            return self.foreign("<[*]>") if negated else self.reserve()
        return self.foreign(f"<[{'^' * negated}{listed}]>")

    def reserve(self, parametric: bool = False) -> str:
        """A name for a rule that is defined later, or never, and then matches nothing.

        A parametric rule has 64 bits of state. It is used as `name::value`, and its alternatives may be `guarded`.
        """
        name = f"r{self.size}"
        self._parametric.update([name] if parametric else [])
        self._alternatives[name] = []
        return name

    def define(self, name: str, alternatives: Iterable[str]) -> str:
        self._alternatives[name] = list(dict.fromkeys(alternatives))
        return name

    def add(self, *alternatives: str) -> str:
        if alternatives not in self._names:
            self._names[alternatives] = self.define(self.reserve(), alternatives)
        return self._names[alternatives]

    def dead_ends(self, root: str) -> set[str]:
        """Of the names that `root` reaches, those that match no text."""
        dead = {name for name in self._reach(root) if name in self._alternatives} | {NOTHING}
        users: defaultdict[str, list[tuple[str, set[str]]]] = defaultdict(list)
        settled = []
        for rule in dead - {NOTHING}:
            for alternative in self._alternatives[rule]:
                needs = _needs(alternative) & dead
                for name in needs:
                    users[name].append((rule, needs))
                settled += [] if needs else [rule]
        for name in settled:
            dead.discard(name)
            for rule, needs in users.pop(name, ()):
                needs.remove(name)
                settled += [] if needs else [rule]
        return dead

    def render(self, root: str) -> str:
        """The grammar that `root` reaches, less its dead ends: a matcher must always have a way on."""
        dead = self.dead_ends(root) if root in self._alternatives else set()
        lines = []
        wanted = list(dict.fromkeys([NOTHING, root]))
        seen = set(wanted)
        for name in wanted:
            body = self._leaves.get(name)
            if body is None:
                body = self._compounds.get(name) or self._living(name, dead)
                fresh = dict.fromkeys(used for used, _ in _SYMBOL.findall(body) if used not in seen)
                seen.update(fresh)
                wanted += fresh
            lines.append(f"{name}{'::_' * (name in self._parametric)}: {body}\n")
        # llguidance follows names by recursion, and a long chain of rules would overflow its stack. An alternative
        # that matches nothing has it meet the deepest rules first.
        stages = [name for name in wanted if name in self._alternatives and name not in self._parametric][
            _STAGE::_STAGE
        ]
        detour = f"{NOTHING} {' '.join(reversed(stages))} | " if stages else ""
        return "".join([f"{HEADER}start: {detour}{root}\n", *lines])

    @property
    def size(self) -> int:
        return len(self._leaves) + len(self._compounds) + len(self._alternatives)

    def _name(self, kind: str, table: dict[str, str], body: str) -> str:
        if body not in self._names:
            name = self._names[body] = f"{kind}{self.size}"
            table[name] = body
        return self._names[body]

    def _compound(self, body: str) -> str:
        return self._name("T", self._compounds, body)

    def _join(self, operator: str, terminals: list[str], otherwise: str) -> str:
        return self._compound(operator.join(terminals)) if len(terminals) > 1 else next(iter(terminals), otherwise)

    def _reach(self, root: str) -> set[str]:
        seen, wanted = {root}, [root]
        for name in wanted:
            fresh = {used for used, _ in _SYMBOL.findall(" ".join(self._alternatives.get(name, ())))} - seen
            seen |= fresh
            wanted += fresh
        return seen

    def _living(self, rule: str, dead: set[str]) -> str:
        kept = (each for each in self._alternatives[rule] if _needs(each).isdisjoint(dead))
        return " | ".join(_written(each, dead) for each in kept)


def _written(alternative: str, dead: set[str]) -> str:
    symbols, mark, condition = alternative.partition(" %needs")[0].partition(" %if ")
    run = " ".join(found[0] for found in _SYMBOL.finditer(symbols) if found[1] != EMPTY and found[1] not in dead)
    return (run or '""') + mark + condition


def _needs(alternative: str) -> set[str]:
    return {name for name, count in _SYMBOL.findall(alternative) if not count.startswith("{0,")}
