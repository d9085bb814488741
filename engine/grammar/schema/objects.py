"""Rules for objects: the named members in the schema's order and then any further ones, or all in any order."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations

from engine.grammar.lark import NOTHING, Rules, Unenforceable, counted, guarded
from engine.grammar.schema.case import Case
from engine.grammar.schema.combinators import cases_of
from engine.grammar.schema.layout import Layout
from engine.grammar.schema.node import MENTIONED, Node
from engine.grammar.schema.strings import StringWriter

_OPENING = ("additionalProperties", "then", "else", "dependencies", "dependentRequired", "dependentSchemas")
_MOST_OVERLAPS = 64
_MOST_COUNTED = 10_000  # members times counts; each takes two rules, and llguidance holds some tens of thousands
_BITS = 64  # of a parametric rule's state

_WriteValue = Callable[[str | None, tuple[Node, ...]], str]  # from the member's name, if it has one, and its schemas


class ObjectWriter:
    def __init__(self, rules: Rules, strings: StringWriter, layout: Layout, write_value: _WriteValue) -> None:
        self._rules = rules
        self._strings = strings
        self._write_value = write_value
        self._layout = layout
        self._opening, self._comma, self._closing = map(rules.literal, (layout.opening, layout.comma, layout.closing))

    def write(self, case: Case) -> str:
        required = set(case.names("required"))
        names = list(dict.fromkeys(case.names("properties") + case.names("required") + case.names(MENTIONED)))
        low, high = case.counts("Properties")
        further = list(self._further_members(case, names, needed=low > len(names)))
        if further and low > len(names) + 1:
            reason = "members that the schema does not name may repeat, so only one counts"
            next(case.having("minProperties")).waive("minProperties", reason)
            low = 1
        named = {name: self._member(case, name) for name in names}
        if not self._layout.any_order or len(names) + len(further) < 2 or not names or len(required) > _BITS:
            return self._in_order(case, named, further, low, high)
        if low <= max(len(required), 1) and high >= len(names) + (math.inf if further else 0):
            return self._in_any_order(named, required, further, low, math.inf)
        ordered = self._in_order(case, named, further, low, high)
        if further or len(names) > _BITS:  # the bits cannot count these members
            return ordered
        return self._in_any_order(named, required, [], low, high, self._rules.add(ordered))

    def _in_any_order(
        self, named: dict[str, str], required: set[str], further: list[str], low: int, high: float, *needs: str
    ) -> str:
        """A bit says that a member has been written. Required ones come first, and those past the bits may repeat."""
        rules, count = self._rules, len(required)
        members = [rules.add(named[name]) for name in sorted(named, key=lambda name: name not in required)]
        more = rules.reserve(parametric=True)
        first = [] if required or low else [self._closing]
        later = []
        for bit, member in enumerate(members[:_BITS]):
            condition = f"bit_clear({bit})"
            if bit >= count and high < len(members):  # the required members must still fit
                if high <= count:
                    continue
                condition = f"and({condition},bit_count_lt([{count}:{len(members)}],{int(high) - count}))"
            first.append(f"{member} {more}::{1 << bit:#x}")
            later.append(guarded(f"{self._comma} {member} {more}::set_bit({bit})", condition))
        if repeating := members[_BITS:] + further:
            first.append(f"{rules.add(*repeating)} {more}::0x0")
            later.append(f"{self._comma} {rules.add(*repeating)} {more}::_")
        enough = f"bit_count_ge(_,{low if low > 1 else 0})"
        condition = f"and(is_ones([0:{count}]),{enough})" if count else enough
        rules.define(more, [*later, guarded(self._closing, condition, [*members[:count], *needs])])
        return f"{self._opening} {rules.add(*first)}"

    def _in_order(self, case: Case, named: dict[str, str], further: list[str], low: int, high: float) -> str:
        rules, names, required = self._rules, list(named), set(case.names("required"))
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
            member, later, members = named[name], members, []
            for count in range(top + 1):
                closing = [self._closing] if may_close and low <= count + 1 else []
                rest = rules.add(*closing, f"{self._comma} {later[min(count + 1, top)]}")
                taken = f"{member} {rest}" if count < high else NOTHING
                members.append(rules.add(taken) if name in required else rules.add(taken, later[count]))
            may_close = may_close and name not in required
        return f"{self._opening} {rules.add(members[0], *[self._closing] * (may_close and not low))}"

    def _member(self, case: Case, name: str) -> str:
        if not all(node.child("propertyNames").accepts(name) for node in case.having("propertyNames")):
            return NOTHING
        key = " ".join(map(self._rules.literal, self._layout.key(name))) or NOTHING
        return f"{key} {self._write_value(name, case.member(name))}"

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
                    key = strings.key(name_case, within if excluded or chosen else None)
                    if key != NOTHING:
                        yield f"{key} {self._write_value(None, schemas)}"


def _overlaps(patterns: list[str]) -> list[tuple[str, ...]]:
    """The sets of patterns that one name may match: each alone, and the larger sets while they are few."""
    sets: list[tuple[str, ...]] = [(pattern,) for pattern in patterns]
    for size in range(2, len(patterns) + 1):
        if len(sets) + math.comb(len(patterns), size) > _MOST_OVERLAPS:
            break
        sets += combinations(patterns, size)
    return sets
