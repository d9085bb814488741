"""Makes a grammar of fewer rules, because xgrammar takes time and memory of rules × size to serialize one.

It works on xgrammar's own form of the whole grammar, where the schemas of all tools can share their rules. Every rule
keeps its number and its language, since macros name rules too. xgrammar then drops those that nothing uses.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import xgrammar

_BYTES, _EMPTY, _RULE, _SEQUENCE, _CHOICE, _REPEAT = 0, 3, 4, 5, 6, 8  # xgrammar's kinds of expression
_NO_ATTRIBUTES = (-1, False, -1, -1, "", False, None)

_Element = tuple[int, ...]  # its kind, then its data, which for `_RULE` and `_REPEAT` start with a rule's number
_Alternative = tuple[_Element, ...]
_Bodies = dict[int, tuple[_Alternative, ...]]  # by rule; a macro has none


def shrink(structural_tag: str) -> xgrammar.Grammar | None:
    """None for the few tags that must be compiled as they are."""
    try:
        document = json.loads(xgrammar.Grammar.from_structural_tag(structural_tag).serialize_json())
    except RuntimeError:  # it is wrong, or names a token by its text, which only a compiler can look up
        return None
    expressions, rules = _Expressions(document), document["rules"]
    if document["suffix_stop_infos"] or expressions.spell_nul():  # merging would break the one, compiling the other
        return None
    bodies = {number: body for number, rule in enumerate(rules) if (body := expressions.read_body(rule[1]))}
    attributes = {number: tuple(rule[2:]) for number, rule in enumerate(rules) if tuple(rule[2:]) != _NO_ATTRIBUTES}
    root = document["root_rule_id"]
    bodies = _merge(bodies, attributes, root)
    uses = Counter([root, root, *(rule for body in bodies.values() for rule in _named(body))])
    single = {rule for rule in bodies if uses[rule] == 1 and rule not in attributes}
    for rule, inlined in _inline(bodies, single.__contains__):
        rules[rule][1] = expressions.write_body(inlined)
    return xgrammar.Grammar.deserialize_json(json.dumps(document))


class _Expressions:
    """xgrammar's table of them. Each is its kind, the length of its data, and the data."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._data: list[int] = document["grammar_expr_data"]
        self._starts: list[int] = document["grammar_expr_indptr"]

    def spell_nul(self) -> bool:
        return any(kind == _BYTES and 0 in data for kind, *data in map(self._read, range(len(self._starts))))

    def read_body(self, number: int) -> tuple[_Alternative, ...]:
        kind, *alternatives = self._read(number)
        return tuple(tuple(map(self._read, self._read(each)[1:])) for each in alternatives) if kind == _CHOICE else ()

    def write_body(self, body: list[_Alternative]) -> int:
        empty = [self._write(_EMPTY)] if () in body else []  # it must come first
        others = [self._write(_SEQUENCE, *(self._write(*element) for element in each)) for each in body if each]
        return self._write(_CHOICE, *empty, *others)

    def _read(self, number: int) -> _Element:
        start = self._starts[number]
        return self._data[start], *self._data[start + 2 : start + 2 + self._data[start + 1]]

    def _write(self, kind: int, *data: int) -> int:
        self._starts.append(len(self._data))
        self._data += kind, len(data), *data
        return len(self._starts) - 1


def _named(body: tuple[_Alternative, ...]) -> Iterator[int]:
    return (element[1] for alternative in body for element in alternative if element[0] in (_RULE, _REPEAT))


def _merge(bodies: _Bodies, attributes: dict[int, tuple[Any, ...]], root: int) -> _Bodies:
    """Less the aliases, and the rules that equal another. Of rules that use each other in a circle, none goes."""
    stand_ins: dict[int, int] = {}
    first_with: dict[object, int] = {}

    def renamed(rule: int, itself: int) -> tuple[_Alternative, ...]:
        def rename(kind: int, *data: int) -> _Element:
            if kind not in (_RULE, _REPEAT):
                return kind, *data
            return kind, itself if data[0] == rule else stand_ins.get(data[0], data[0]), *data[1:]

        return tuple(tuple(rename(*element) for element in alternative) for alternative in bodies[rule])

    for rule in _used_first(bodies):
        match body := renamed(rule, -1):
            case [[[kind, other]]] if kind == _RULE and other in stand_ins and rule not in attributes:
                stand_ins[rule] = other
            case _:
                stand_ins[rule] = first_with.setdefault((body, attributes.get(rule)), rule)
    return {rule: renamed(rule, rule) for rule in bodies if stand_ins[rule] == rule or rule == root}


def _used_first(bodies: _Bodies) -> Iterator[int]:
    """Each rule after those that it uses. Chains of rules are too long for recursion."""
    seen = set()
    path = [(-1, iter(bodies))]
    while path:
        used = next((rule for rule in path[-1][1] if rule in bodies and rule not in seen), None)
        if used is not None:
            seen.add(used)
            path.append((used, _named(bodies[used])))
        elif (rule := path.pop()[0]) >= 0:
            yield rule


def _inline(bodies: _Bodies, is_single: Callable[[int], bool]) -> Iterator[tuple[int, list[_Alternative]]]:
    """The rules that stay, each with those in place that only it uses."""
    staying = [rule for rule in bodies if not is_single(rule)]
    for rule in staying:
        body = list(_expand(bodies[rule], bodies, is_single))
        staying += filter(is_single, _named(tuple(body)))
        yield rule, body


def _expand(
    body: tuple[_Alternative, ...], bodies: _Bodies, is_single: Callable[[int], bool]
) -> Iterator[_Alternative]:
    """A rule with one alternative fits anywhere, and a rule with several where it is a whole alternative."""

    def inner(element: _Element) -> tuple[_Alternative, ...]:
        return bodies[element[1]] if element[0] == _RULE and is_single(element[1]) else ()

    alternatives = list(body)
    for alternative in alternatives:
        elements: list[_Element] = []
        unread = list(reversed(alternative))
        while unread:
            element = unread.pop()
            if len(inner(element)) == 1:
                unread += reversed(inner(element)[0])
            else:
                elements.append(element)
        if len(elements) == 1 and inner(elements[0]):
            alternatives += inner(elements[0])
        else:
            yield tuple(elements)
