"""Writing xgrammar's EBNF."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator

from engine.grammar.shortest import Production, read_rule, shortest_lengths

_NAME = re.compile(r"\br\d+")


class Unenforceable(Exception):
    """A constraint is wrong, or a grammar cannot hold the output to it. The message is for the user."""


def literal(text: str) -> str:
    # xgrammar would end a literal at a NUL.
    return r" [\u0000] ".join(json.dumps(piece, ensure_ascii=False) for piece in text.split("\0"))


def counted(element: str, low: int, high: float) -> str:
    return f"{element}{{{low},{'' if high == math.inf else int(high)}}}"


class Rules:
    """A grammar being written. An alternative is a flat sequence: literals, sets and rules, each perhaps counted."""

    def __init__(self) -> None:
        self._alternatives: dict[str, list[str]] = {}
        self._attributes: dict[str, str] = {}
        self._names: dict[tuple[str, ...], str] = {}

    def reserve(self) -> str:
        """A name for a rule that is defined later, or never, and then matches nothing."""
        name = f"r{len(self._alternatives)}"
        self._alternatives[name] = []
        return name

    def define(self, name: str, alternatives: Iterable[str]) -> str:
        self._alternatives[name] = list(alternatives)
        return name

    def add(self, *alternatives: str, attributes: str = "") -> str:
        """Equal rules share a name."""
        key = (attributes, *alternatives)
        if key not in self._names:
            self._names[key] = self.define(self.reserve(), alternatives)
            if attributes:
                self._attributes[self._names[key]] = attributes
        return self._names[key]

    def alive(self) -> Collection[str]:
        """The rules that match some text."""
        return shortest_lengths(production for production, _ in self._productions())

    def render(self, root: str) -> str | None:
        """The grammar that `root` reaches, less dead ends, or None. `x{0,n}` needs an `x` that is not one."""
        alive = self.alive()
        if root not in alive:
            return None
        kept: dict[str, list[str]] = {"root": [root]}
        for production, alternative in self._productions():
            if all(rule in alive for rule, _ in production.needs):
                kept.setdefault(production.rule, []).append(alternative)
        lines, wanted = [], ["root"]
        for name in wanted:
            if body := " | ".join(kept.pop(name, ())):
                lines.append(f"{name}{self._attributes.get(name, '')} ::= {body}\n")
                wanted += _NAME.findall(body)
        return "".join(lines)

    def _productions(self) -> Iterator[tuple[Production, str]]:
        for name, alternatives in self._alternatives.items():
            for alternative in alternatives:
                yield next(read_rule(name, alternative)), alternative
