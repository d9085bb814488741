"""The shortest text of each rule of a grammar. A rule without one is a dead end: it can be entered and never left."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_RULE = re.compile(r"^([\w.-]+)(?:\[.*?\])? ::= (.*)$", re.MULTILINE)
_ELEMENT = re.compile(
    r"""(?: (?P<literal>"(?:\\.|[^"\\])*") | (?P<set>\[(?:\\.|[^\]\\])*\]) | (?P<macro>\w+\() | (?P<rule>[\w.-]+) )
        (?: (?P<star>\*) | \{(?P<times>\d+)[^}]*\} )?
        | (?P<bar>\|) | (?P<lookahead>\(=)""",
    re.VERBOSE,
)


class Production(NamedTuple):
    """One alternative of a rule, without what it may leave out."""

    rule: str
    characters: int  # an escape counts as the characters that spell it
    needs: list[tuple[str, int]]  # a rule, and how many times


def read_productions(ebnf: str) -> Iterator[Production]:
    """`ebnf` is in xgrammar's normal form: a rule a line, each a flat choice of sequences."""
    for rule, body in _RULE.findall(ebnf):
        yield from read_rule(rule, body)


def read_rule(rule: str, body: str) -> Iterator[Production]:
    characters = 0
    needs: list[tuple[str, int]] = []
    for element in _ELEMENT.finditer(body):
        times = 0 if element["star"] else int(element["times"] or 1)
        if element["lookahead"] or element["macro"]:
            break
        if element["bar"]:
            yield Production(rule, characters, needs)
            characters, needs = 0, []
        elif element["set"] == "[]" and times:
            needs.append(("[]", times))  # matches nothing, like a rule that is never settled
        elif not element["rule"]:
            characters += times * (len(element["literal"]) - 2 if element["literal"] else 1)
        elif times:
            needs.append((element["rule"], times))
    yield Production(rule, characters, needs)


def shortest_lengths(productions: Iterable[Production]) -> dict[str, int]:
    """Rules are settled shortest first, as in Dijkstra's algorithm. Dead ends are absent from the result."""
    listed = list(productions)
    totals = [production.characters for production in listed]
    unsettled = [len(production.needs) for production in listed]
    users = defaultdict(list)
    for number, production in enumerate(listed):
        for rule, times in production.needs:
            users[rule].append((number, times))
    ready = sorted((production.characters, production.rule) for production in listed if not production.needs)
    lengths: dict[str, int] = {}
    while ready:
        length, rule = heapq.heappop(ready)
        if rule in lengths:
            continue
        lengths[rule] = length
        for number, times in users[rule]:
            totals[number] += times * length
            unsettled[number] -= 1
            if not unsettled[number]:
                heapq.heappush(ready, (totals[number], listed[number].rule))
    return lengths
