"""From a schema to the grammar of its documents, on one line and with the separators of `json.dumps`."""

import json
from collections import deque
from collections.abc import Iterator

from engine.grammar.ebnf import Rules, Unenforceable, literal
from engine.grammar.schema.case import Case
from engine.grammar.schema.combinators import cases_of
from engine.grammar.schema.node import Node
from engine.grammar.schema.numbers import NumberWriter
from engine.grammar.schema.objects import ObjectWriter, more_of
from engine.grammar.schema.strings import StringWriter


def schema_to_ebnf(schema: object, within: object = True) -> str:
    """`within` is a second schema, without references, that the document as a whole must meet too."""
    return _Translation().run((Node.read(schema, "#", schema), Node.read(within, "the top", within)))


class _Translation:
    def __init__(self) -> None:
        self._rules = Rules()
        self._strings = StringWriter(self._rules)
        self._numbers = NumberWriter(self._rules)
        self._objects = ObjectWriter(self._rules, self._strings, self._value)
        self._values: dict[tuple[Node, ...], str] = {}
        self._cases: dict[Case, str] = {}
        self._unwritten: deque[tuple[Node, ...]] = deque()

    def run(self, nodes: tuple[Node, ...]) -> str:
        root = self._value(nodes)
        while self._unwritten:
            pending = self._unwritten.popleft()
            self._rules.define(self._values[pending], map(self._case, cases_of(pending)))
        ebnf = self._rules.render(root)
        if ebnf is None:
            raise Unenforceable(f"No document meets the schema: {self._why_none()}.")
        return ebnf

    def _value(self, nodes: tuple[Node, ...]) -> str:
        """The rule for a value that meets all of `nodes`. It is written later, so schemas may be recursive."""
        if nodes not in self._values:
            self._values[nodes] = self._rules.reserve()
            self._unwritten.append(nodes)
        return self._values[nodes]

    def _case(self, case: Case) -> str:
        case = Case(tuple(node for node in case.nodes if node.keywords.keys() - {"$ref"}))  # references share a rule
        if case not in self._cases:
            self._cases[case] = self._rules.add(*self._alternatives(case))
        return self._cases[case]

    def _alternatives(self, case: Case) -> Iterator[str]:
        if (constants := case.constants()) is not None:
            yield from (literal(json.dumps(value, ensure_ascii=False)) for value in constants)
            return
        for kind in case.written_types():
            match kind:
                case "object":
                    yield self._objects.write(case)
                case "array":
                    yield self._array(case)
                case "string":
                    yield self._strings.write(case)
                case "number" | "integer":
                    yield self._numbers.write(case, whole=kind == "integer")
                case "boolean":
                    yield from ('"true"', '"false"')
                case "null":
                    yield '"null"'

    def _array(self, case: Case) -> str:
        low, high = case.counts("Items")
        listed = max(map(len, case.values("prefixItems")), default=0)
        if listed and not case.values("items"):  # a tuple, unless the schema asks for more
            high = min(high, max(listed, low))
        singles = int(min(max(listed, 1), high))  # items with a rule of their own; the first has no comma
        if listed and not case.values("minItems"):
            low = int(min(listed, high))
        rest = more_of(self._rules, self._value(case.item(singles)), max(low - singles, 0), high - singles, "]")
        for index in reversed(range(singles)):
            item = f"{literal(', ' if index else '')} {self._value(case.item(index))} {rest}"
            rest = self._rules.add(item, '"]"') if index >= low else self._rules.add(item)
        return f'"[" {rest}'

    def _why_none(self) -> str:
        """Names the innermost place that has no value, leaving aside those that are meant to have none."""
        alive = self._rules.alive()
        for nodes, rule in reversed(self._values.items()):
            if rule not in alive and Case(nodes).allowed_types():
                keywords = ", ".join(f"`{keyword}`" for keyword in nodes[0].keywords)
                return f"at {nodes[0].path}, no finite value meets {keywords}"
        return "its `type` leaves no value, or none of the type needed here"
