"""Rules for JSON objects: the named members in the schema's order, then any further ones."""

import json
import math
from collections.abc import Callable, Iterator

from engine.grammar.ebnf import Rules, Unenforceable, counted, literal
from engine.grammar.regular.expression import ANYTHING, Expression, complement, concat, either, text
from engine.grammar.schema.case import Case
from engine.grammar.schema.combinators import cases_of
from engine.grammar.schema.node import Node
from engine.grammar.schema.strings import StringWriter, read_pattern

MAX_NAME_STATES = 64  # spent on keeping further members from repeating a named one


class ObjectWriter:
    def __init__(self, rules: Rules, strings: StringWriter, write_value: Callable[[tuple[Node, ...]], str]) -> None:
        self._rules = rules
        self._strings = strings
        self._write_value = write_value

    def write(self, case: Case) -> str:
        required = set(case.names("required"))
        names = list(dict.fromkeys(case.names("properties") + case.names("required")))
        further = list(self._further_members(case, names))
        low, high = case.counts("Properties")
        if further and low > len(names) + 1:
            node = next(case.having("minProperties"))
            raise node.refuse("minProperties", "members that the schema does not name may repeat, so only one counts")
        # `rest[count]` finishes an object that has `count` members so far. Beyond `top`, counting changes nothing.
        top = int(min(len(names), max(low, 1) if high == math.inf else high + 1))
        member = self._rules.add(*further)
        rest = [self._ending(member, count, low, high) for count in range(top + 1)]
        for name in reversed(names):
            rest = self._before(rest, name, case, name in required)
        return f'"{{" {rest[0]}'

    def _before(self, rest: list[str], name: str, case: Case, required: bool) -> list[str]:
        allowed = all(node.child("propertyNames").accepts(name) for node in case.having("propertyNames"))
        value = self._write_value(case.member(name)) if allowed else self._rules.reserve()
        key = json.dumps(name, ensure_ascii=False) + ": "
        rules = []
        for count, skipped in enumerate(rest):
            taken = f"{literal(', ' + key if count else key)} {value} {rest[min(count + 1, len(rest) - 1)]}"
            rules.append(self._rules.add(taken) if required else self._rules.add(taken, skipped))
        return rules

    def _ending(self, member: str, count: int, low: int, high: float) -> str:
        ways = ['"}"'] if low <= count <= high else []
        if low <= count + 1 <= high:
            first = f'", " {member}' if count else member
            ways.append(f"{first} {more_of(self._rules, member, 0, high - count - 1, '}')}")
        return self._rules.add(*ways)

    def _further_members(self, case: Case, names: list[str]) -> Iterator[str]:
        """A name matches one of the patterns or none. Where members are described, the latter must be asked for."""
        patterns = {
            pattern: node for node in case.having("patternProperties") for pattern in node.keywords["patternProperties"]
        }
        patterned = any(schema is not False for each in case.values("patternProperties") for schema in each.values())
        closed = (patterned or case.values("properties")) and not case.values("additionalProperties")
        name_cases = cases_of([node.child("propertyNames") for node in case.having("propertyNames")])
        for chosen in patterns if closed else [*patterns, None]:
            schemas = case.further_member(chosen)
            if not Case(schemas).allowed_types():
                continue
            conditions = [complement(_taken(names))]
            for pattern, node in patterns.items():
                matching = read_pattern(node, "patternProperties", pattern, generous=pattern != chosen)
                conditions.append(matching if pattern == chosen else complement(matching))
            for name_case in name_cases:
                if "string" in name_case.allowed_types():
                    yield f'{self._name(case, name_case, conditions)} ": " {self._write_value(schemas)}'

    def _name(self, case: Case, name_case: Case, conditions: list[Expression]) -> str:
        try:
            return self._strings.write(name_case, conditions)
        except Unenforceable as error:
            if name_case.nodes:
                raise
            keyword = "patternProperties" if case.values("patternProperties") else "additionalProperties"
            raise next(case.having(keyword), case.nodes[0]).refuse(keyword, error) from None


def more_of(rules: Rules, element: str, low: int, high: float, closing: str) -> str:
    """From `low` to `high` more elements, each after a comma, and then the closing bracket."""
    one, end = rules.add(f'", " {element}'), literal(closing)
    if (low, high) == (0, math.inf):
        rule = rules.reserve()
        return rules.define(rule, [end, f'", " {element} {rule}'])
    some = [f"{counted(one, max(low, 1), high)} {end}"] if max(low, 1) <= high else []
    return rules.add(*some) if low else rules.add(end, *some)


def _taken(names: list[str]) -> Expression:
    """The names, or if they are many, all that begin as they do."""
    beginnings: set[str] = set()
    for size in range(1, max(map(len, names), default=0) + 1):
        beginnings |= {name[:size] for name in names}
        if len(beginnings) > MAX_NAME_STATES and size > 1:
            kept = size - 1
            return either(*(concat(text(name[:kept]), ANYTHING) if name[kept:] else text(name) for name in names))
    return either(*map(text, names))
