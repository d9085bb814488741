"""From a schema to the rules of its documents, on one line and with the separators of `json.dumps`.

Each terminal is one token of JSON, so none can run on into the next.
"""

import json
import re
from collections import deque
from collections.abc import Iterator

from engine.grammar.lark import Rules, Unenforceable, counted
from engine.grammar.probe import Probe
from engine.grammar.schema.case import Case
from engine.grammar.schema.combinators import cases_of
from engine.grammar.schema.document import Document
from engine.grammar.schema.node import Node
from engine.grammar.schema.numbers import NumberWriter
from engine.grammar.schema.objects import ObjectWriter
from engine.grammar.schema.strings import StringWriter

_JSON_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|[,:] |[\w.+-]+|.', re.DOTALL)


def json_tokens(text: str) -> list[str]:
    """The text, cut as a document's terminals would cut it."""
    return _JSON_TOKEN.findall(text)


class Translation:
    def __init__(self, rules: Rules, probe: Probe) -> None:
        self._rules = rules
        self._strings = StringWriter(rules, probe)
        self._numbers = NumberWriter(rules, probe)
        self._objects = ObjectWriter(rules, self._strings, self._value)
        self._values: dict[tuple[Node, ...], str] = {}
        self._cases: dict[Case, str] = {}
        self._unwritten: deque[tuple[Node, ...]] = deque()

    def write(self, schema: object, within: object, strict: bool) -> tuple[str, list[tuple[str, str, str]]]:
        """The rule, and each waived keyword with its path and the reason. The whole document meets `within` too."""
        self._values, self._cases = {}, {}
        document, frame = (Document(each, strict, self._strings.patterns.finds) for each in (schema, within))
        top, whole = Node.read(schema, "#", document), Node.read(within, "the top", frame)
        root = self._rules.add(*(self._case(case.as_meant()) for case in cases_of((top, whole))))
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
            if strict or root == self._values.get((whole,)):
                raise Unenforceable(f"No document meets the schema: {reason}.")
            for keyword in keywords:
                node.waive(keyword, "no finite value meets the keywords here")
            if nodes:
                self._rules.define(self._values[nodes], [self._value(())])
            else:
                root = self._value((whole,))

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
        rules = self._rules
        if (constants := case.constants) is not None:
            runs = [list(map(rules.literal, json_tokens(json.dumps(each, ensure_ascii=False)))) for each in constants]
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
        opening, comma, closing = map(rules.literal, ("[", ", ", "]"))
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
