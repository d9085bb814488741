"""From a schema to the rules of its documents, on one line and with the separators of `json.dumps` or a layout's.

Each terminal is one token of JSON, so none can run on into the next.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping

from engine.grammar.lark import Rules, Unenforceable, counted
from engine.grammar.probe import Probe
from engine.grammar.schema.case import Case
from engine.grammar.schema.combinators import cases_of
from engine.grammar.schema.document import Document
from engine.grammar.schema.layout import JSON, XML, Layout
from engine.grammar.schema.node import TYPES, Node
from engine.grammar.schema.numbers import NumberWriter
from engine.grammar.schema.objects import ObjectWriter
from engine.grammar.schema.parameters import ParameterWriter
from engine.grammar.schema.strings import StringWriter


class Translation:
    def __init__(self, rules: Rules, probe: Probe, layout: Layout) -> None:
        self._rules = rules
        self._layout = JSON if layout == XML else layout
        self._strings = StringWriter(rules, probe, self._layout)
        self._numbers = NumberWriter(rules, probe)
        self._objects = ObjectWriter(rules, self._strings, self._layout, lambda _, nodes: self._value(nodes))
        self._xml: ObjectWriter | None = None
        if layout == XML:
            texts = StringWriter(rules, probe, XML)
            values = ParameterWriter(rules, probe, texts, self._of_types)
            self._xml = ObjectWriter(
                rules, texts, XML, lambda name, nodes: values.write(nodes, self._types.get(name, self._types[None]))
            )
        self._values: dict[tuple[Node, ...], str] = {}
        self._cases: dict[Case, str] = {}
        self._unwritten: deque[tuple[Node, ...]] = deque()
        self._types: Mapping[str | None, Collection[str]] = {}
        self._ceiling = math.inf
        self._whole: Node

    def write(
        self,
        schema: object,
        within: object,
        strict: bool,
        types: Mapping[str | None, Collection[str]],
        most_rules: int | None,
    ) -> tuple[str, list[tuple[str, str, str]]]:
        """The rule, and each waived keyword with its path and the reason. The whole document meets `within` too.

        `types` are those of XML parameters by their names, and under None those of all others.
        """
        self._values, self._cases, self._unwritten, self._types = {}, {}, deque(), types
        self._ceiling = math.inf if most_rules is None else self._rules.size + most_rules
        document, frame = (Document(each, strict, self._strings.patterns.finds) for each in (schema, within))
        top, self._whole = Node.read(schema, "#", document), Node.read(within, "the top", frame)
        root, is_bare = self._root(top, self._whole), False
        while True:
            while self._unwritten:
                pending = self._unwritten.popleft()
                self._rules.define(self._values[pending], map(self._case, cases_of(pending)))
            if root not in (dead := self._rules.dead_ends(root)):
                return root, [(*place, reason) for place, reason in document.waived.items()]
            # The innermost place that has no value, leaving aside those that are meant to have none.
            places = (nodes for nodes, rule in reversed(self._values.items()) if rule in dead)
            nodes = next((nodes for nodes in places if Case(nodes).allowed_types()), None)
            node = nodes[0] if nodes else top
            keywords = node.assertions or ["type"]
            reason = f"at {node.path}, no finite value meets {', '.join(f'`{each}`' for each in keywords)}"
            if strict or is_bare:
                raise Unenforceable(f"No document meets the schema: {reason}.")
            for keyword in keywords:
                node.waive(keyword, "no finite value meets the keywords here")
            if nodes:
                self._rules.define(self._values[nodes], [self._value(())])
            else:
                root, is_bare = self._root(self._whole) if self._xml else self._value((self._whole,)), True

    def _root(self, *nodes: Node) -> str:
        cases = [case.as_meant() for case in cases_of(nodes)]
        if self._xml is None:
            return self._rules.add(*map(self._case, cases))
        for node in (node for case in cases for node in case.having("const", "enum")):
            node.waive("const" if "const" in node.keywords else "enum", "this model writes each parameter by itself")
        # The reader may know a parameter that a case does not name. Then a string there must not look like anything.
        if any(self._types.keys() - {None, *case.names("properties")} for case in cases):
            self._types = {**self._types, None: TYPES}
        return self._rules.add(*map(self._xml.write, cases))

    def _of_types(self, case: Case, types: list[str]) -> Iterator[str]:
        narrowed = case.plus(self._whole.added({"type": types}))
        return self._alternatives(narrowed) if narrowed.allowed_types() else iter(())

    def _value(self, nodes: tuple[Node, ...]) -> str:
        """The rule for a value that meets all of `nodes`. It is written later, so schemas may be recursive."""
        if nodes not in self._values:
            self._values[nodes] = self._rules.reserve()
            self._unwritten.append(nodes)
        return self._values[nodes]

    def _case(self, case: Case) -> str:
        case = Case(tuple(node for node in case.nodes if node.asserts))  # so references share a rule
        if case not in self._cases:
            self._cases[case] = self._rules.add(*self._alternatives(case))
        return self._cases[case]

    def _alternatives(self, case: Case) -> Iterator[str]:
        rules, layout = self._rules, self._layout
        if rules.size > self._ceiling:
            raise Unenforceable("it takes too many rules, alone or with the schemas before it")
        if (constants := case.constants) is not None:
            runs = [list(map(rules.literal, layout.tokens(each))) for each in constants if layout.can_spell(each)]
            yield rules.either(*(run[0] for run in runs if len(run) == 1))
            yield from (" ".join(run) for run in runs if len(run) > 1)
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
                    yield rules.regex("true|false")
                case "null":
                    yield rules.literal("null")

    def _array(self, case: Case) -> str:
        rules = self._rules
        opening, comma, closing = map(rules.literal, ("[", self._layout.comma, "]"))
        low, high = case.counts("Items")
        if low > high:
            return rules.reserve()
        listed = max(map(len, case.values("prefixItems")), default=0)
        singles = int(min(max(listed, 1), high))  # items with a rule of their own; the first has no comma
        further = rules.add(f"{comma} {self._value(case.item(singles))}")
        rest = f"{counted(further, max(low - singles, 0), high - singles)} {closing}"
        for index in reversed(range(singles)):
            item = f"{comma if index else ''} {self._value(case.item(index))} {rest}"
            rest = rules.add(item, closing) if index >= low else rules.add(item)
        return f"{opening} {rest}"
