"""What several schemas say together about one value."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from engine.grammar.lark import Unenforceable
from engine.grammar.schema.node import TYPES, Node

_HINTS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


@dataclass(frozen=True)
class Case:
    """Schemas that must all hold, and whose `$ref`, `allOf`, `anyOf` and `oneOf` have been followed."""

    nodes: tuple[Node, ...] = ()

    def plus(self, *nodes: Node) -> "Case":
        return Case(tuple(dict.fromkeys((*self.nodes, *nodes))))

    def having(self, *keywords: str) -> Iterator[Node]:
        return (node for node in self.nodes if not node.keywords.keys().isdisjoint(keywords))

    def values(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.having(keyword)]

    def names(self, keyword: str) -> list[str]:
        """All that `properties`, `patternProperties` or `required` list, in order."""
        return list(dict.fromkeys(name for names in self.values(keyword) for name in names))

    def counts(self, noun: str) -> tuple[int, float]:
        """The range that `min<noun>` and `max<noun>` leave. A ceiling that no reply could reach is none."""
        ceilings = [int(ceiling) for ceiling in self.values(f"max{noun}") if ceiling < 1 << 30]
        return int(max(self.values(f"min{noun}"), default=0)), min(ceilings, default=math.inf)

    def allowed_types(self) -> set[str]:
        """With "number" comes "integer"."""
        allowed = set(TYPES)
        for value in self.values("type"):
            named = {value} if isinstance(value, str) else set(value)
            allowed &= named | {"integer"} if "number" in named else named
        return allowed

    def written_types(self) -> list[str]:
        types = self.allowed_types()
        return [kind for kind in TYPES if kind in types and not (kind == "integer" and "number" in types)]

    def meant_types(self) -> set[str]:
        """The types that the author had in mind. Without `type`, keywords such as `properties` say which."""
        hinted = {kind for kind, keywords in _HINTS.items() if any(self.having(*keywords))}
        if not hinted or any(self.having("type", "enum", "const")):
            return self.allowed_types()
        return hinted | {"integer"} if "number" in hinted else hinted

    def as_meant(self) -> "Case":
        """For a whole document. Nothing before it tells the model what to write, so only the schema can."""
        meant = self.meant_types()
        return self if meant == self.allowed_types() else self.plus(self.nodes[0].added({"type": sorted(meant)}))

    @cached_property
    def constants(self) -> list[Any] | None:
        """The values of `const` or `enum` that meet every other keyword too, or None if there is neither."""
        for node in self.having("const", "enum"):
            if "const" in node.keywords:
                return list(filter(self.accepts, [node.keywords["const"]]))
            # Checking each value against its own list would take quadratic time.
            others = Case(tuple(other.without("enum") if other == node else other for other in self.nodes))
            return list(filter(others.accepts, node.keywords["enum"]))
        return None

    def accepts(self, value: object) -> bool:
        return all(node.without("$ref", "allOf", "anyOf", "oneOf").accepts(value) for node in self.nodes)

    def member(self, name: str) -> tuple[Node, ...]:
        """The schemas of an object's member."""
        return self._member(name, lambda node, pattern: _matches(node, pattern, name))

    def further_member(self, patterns: Collection[str]) -> tuple[Node, ...]:
        """The schemas of a member that `properties` does not list, and whose name matches these patterns alone."""
        return self._member(None, lambda _, pattern: pattern in patterns)

    def item(self, index: int) -> tuple[Node, ...]:
        """The schemas of an array's item."""
        found = []
        for node in self.nodes:
            if index < len(node.keywords.get("prefixItems", ())):
                found.append(node.child("prefixItems", index))
            elif "items" in node.keywords:
                found.append(node.child("items"))
        return tuple(found)

    def _member(self, name: str | None, matches: Callable[[Node, str], bool]) -> tuple[Node, ...]:
        found = []
        for node in self.nodes:
            patterns = node.keywords.get("patternProperties", ())
            own = [node.child("patternProperties", pattern) for pattern in patterns if matches(node, pattern)]
            if name is not None and name in node.keywords.get("properties", ()):
                own.append(node.child("properties", name))
            if not own and "additionalProperties" in node.keywords:
                own.append(node.child("additionalProperties"))
            found += own
        return tuple(found)


def _matches(node: Node, pattern: str, name: str) -> bool:
    try:
        return node.document.finds(pattern, name)
    except Unenforceable as error:
        node.waive("patternProperties", error)
        return False
