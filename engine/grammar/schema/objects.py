"""Rules for JSON objects: the named members in the schema's order, then any further ones."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import combinations

from engine.grammar.lark import NOTHING, Rules, Unenforceable, counted
from engine.grammar.schema.case import Case
from engine.grammar.schema.combinators import cases_of
from engine.grammar.schema.node import MENTIONED, Node
from engine.grammar.schema.strings import StringWriter

_OPENING = ("additionalProperties", "then", "else", "dependencies", "dependentRequired", "dependentSchemas")
_MOST_OVERLAPS = 64
_MOST_COUNTED = 10_000  # members times counts; each takes two rules, and llguidance holds some tens of thousands


class ObjectWriter:
    def __init__(self, rules: Rules, strings: StringWriter, write_value: Callable[[tuple[Node, ...]], str]) -> None:
        self._rules = rules
        self._strings = strings
        self._write_value = write_value
        self._comma, self._colon, self._closing = map(rules.literal, (", ", ": ", "}"))

    def write(self, case: Case) -> str:
        rules, required = self._rules, set(case.names("required"))
        names = list(dict.fromkeys(case.names("properties") + case.names("required") + case.names(MENTIONED)))
        low, high = case.counts("Properties")
        further = list(self._further_members(case, names, needed=low > len(names)))
        if further and low > len(names) + 1:
            reason = "members that the schema does not name may repeat, so only one counts"
            next(case.having("minProperties")).waive("minProperties", reason)
            low = 1
        # `members[count]` writes one member or more, after `count` of them. Beyond `top`, counting changes nothing.
        top = int(min(len(names), max(low - 1, 0) if high >= len(names) + (math.inf if further else 0) else high))
        if top * len(names) > _MOST_COUNTED:
            for keyword in ("minProperties", "maxProperties"):
                for node in case.having(keyword):
                    node.waive(keyword, "there are too many members to count")
            low, high, top = 0, math.inf, 0
        member = rules.add(*further)
        members = [
            rules.add(f"{member} {self._more(member, high - count - 1)}") if low <= count + 1 <= high else NOTHING
            for count in range(top + 1)
        ]
        may_close = True
        for name in reversed(names):
            member, later, members = self._member(case, name), members, []
            for count in range(top + 1):
                closing = [self._closing] if may_close and low <= count + 1 else []
                rest = rules.add(*closing, f"{self._comma} {later[min(count + 1, top)]}")
                taken = f"{member} {rest}" if count < high else NOTHING
                members.append(rules.add(taken) if name in required else rules.add(taken, later[count]))
            may_close = may_close and name not in required
        return f"{rules.literal('{')} {rules.add(members[0], *[self._closing] * (may_close and not low))}"

    def _member(self, case: Case, name: str) -> str:
        if not all(node.child("propertyNames").accepts(name) for node in case.having("propertyNames")):
            return NOTHING
        key = self._rules.literal(json.dumps(name, ensure_ascii=False))
        return f"{key} {self._colon} {self._write_value(case.member(name))}"

    def _more(self, member: str, most: float) -> str:
        return f"{counted(self._rules.add(f'{self._comma} {member}'), 0, most)} {self._closing}"

    def _further_members(self, case: Case, names: list[str], needed: bool) -> Iterator[str]:
        """Where members are described, one whose name matches no pattern must be asked for."""
        rules, strings = self._rules, self._strings
        matching: dict[str, tuple[str, str]] = {}  # the names that surely match each pattern, and those that may
        for node in case.having("patternProperties"):
            for pattern in node.keywords["patternProperties"]:
                try:
                    matching[pattern] = strings.matching(pattern), strings.matching(pattern, generous=True)
                except Unenforceable as error:
                    node.waive("patternProperties", error)
                    case = Case(tuple(n.without("additionalProperties") if n == node else n for n in case.nodes))
                    needed = True
        patterned = any(schema is not False for each in case.values("patternProperties") for schema in each.values())
        closed = (patterned or case.values("properties")) and not needed and not any(case.having(*_OPENING))
        name_cases = cases_of([node.child("propertyNames") for node in case.having("propertyNames")])
        for chosen in ([] if closed else [()]) + _overlaps(list(matching)):
            schemas = case.further_member(chosen)
            if not Case(schemas).allowed_types():
                continue
            excluded = [*map(strings.patterns.text, names), *(matching[p][1] for p in matching if p not in chosen)]
            within = rules.both(*(matching[pattern][0] for pattern in chosen)) if chosen else strings.patterns.anything
            within = rules.without(within, rules.either(*excluded))
            for name_case in name_cases:
                if "string" in name_case.allowed_types():
                    key = strings.write(name_case, within if excluded or chosen else None)
                    if key != NOTHING:
                        yield f"{key} {self._colon} {self._write_value(schemas)}"


def _overlaps(patterns: list[str]) -> list[tuple[str, ...]]:
    """The sets of patterns that one name may match: each alone, and the larger sets while they are few."""
    sets: list[tuple[str, ...]] = [(pattern,) for pattern in patterns]
    for size in range(2, len(patterns) + 1):
        if len(sets) + math.comb(len(patterns), size) > _MOST_OVERLAPS:
            break
        sets += combinations(patterns, size)
    return sets
