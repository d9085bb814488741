"""Which types a tool's parameters can have, as far as a short look at its schema tells. XML does not mark them."""

from functools import cache, partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from engine.grammar.schema.node import TYPES

_ALL = frozenset(TYPES)
_KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_MOST_STEPS = 5_000
_DEEPEST = 16


class ParameterTypes(NamedTuple):
    """The grammar allows no other types than these, so a reader that goes by them cannot disagree with it."""

    named: dict[str, list[str]]
    others: list[str]

    def of(self, name: str) -> list[str]:
        return self.named.get(name, self.others)


def parameter_types(schema: object) -> ParameterTypes:
    walk = _Walk(schema)
    others = walk.types(schema, 0, member=(None,))
    named = {name: sorted(walk.types(schema, 0, member=(name,))) for name in list(walk.names)}
    return ParameterTypes(named, sorted(others))


class _Walk:
    def __init__(self, root: object) -> None:
        self.names: dict[str, None] = {}
        self._steps = 0
        # References may lead to one large schema at every step.
        self._referred = cache(partial(_referred, root))
        self._found: dict[tuple[int, int, object], frozenset[str]] = {}

    def types(self, schema: Any, depth: int, member: tuple[str | None] | None = None) -> frozenset[str]:
        """Those of the value, or of its `member`. Whatever is in doubt may have any type."""
        self._steps += 1
        if not isinstance(schema, dict) or depth > _DEEPEST or self._steps > _MOST_STEPS:
            return _ALL
        if (key := (id(schema), depth, member)) not in self._found:
            self._found[key] = self._combined(schema, depth, member)
        return self._found[key]

    def _combined(self, schema: dict[str, Any], depth: int, member: tuple[str | None] | None) -> frozenset[str]:
        found = self._of_member(schema, depth, *member) if member else _stated(schema)
        if isinstance(reference := schema.get("$ref"), str):
            found &= self.types(self._referred(reference), depth + 1, member)
        for part in _listed(schema, "allOf"):
            found &= self.types(part, depth + 1, member)
        for keyword in ("anyOf", "oneOf"):
            if branches := _listed(schema, keyword):
                found &= frozenset().union(*(self.types(branch, depth + 1, member) for branch in branches))
        return found or _ALL

    def _of_member(self, schema: dict[str, Any], depth: int, name: str | None) -> frozenset[str]:
        properties = schema.get("properties")
        if isinstance(properties, dict):
            self.names.update(dict.fromkeys(properties) if name is None else {})
            if name in properties:
                return self.types(properties[name], depth + 1)
        return _ALL if "patternProperties" in schema else self.types(schema.get("additionalProperties"), depth + 1)


def _referred(schema: Any, reference: str) -> object:
    if not reference.startswith("#/"):
        return None
    for step in unquote(reference).split("/")[1:]:
        schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _stated(schema: dict[str, Any]) -> frozenset[str]:
    names = _listed(schema, "type") or [schema.get("type")]
    if not all(name in TYPES for name in names):
        constants = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        names = [_KINDS.get(type(constant), "null") for constant in constants] or list(TYPES)
    return frozenset([*names, "integer"] if "number" in names else names)
