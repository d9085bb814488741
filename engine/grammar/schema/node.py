"""One schema within a document, with its keywords checked."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import jsonschema
import referencing
import referencing.exceptions

from engine.grammar.ebnf import Unenforceable

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

# The standard's other assertions. Any keyword that is neither here nor in `_SHAPES` is an annotation.
_REFUSED = frozenset(
    {"not", "if", "contains", "uniqueItems", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
)


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_list(value: object, of: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(of, value))


_SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    keyword: (description, test)
    for keywords, description, test in [
        ("type", "a type's name or a list of them", lambda v: v in TYPES or _is_list(v, TYPES.__contains__)),
        ("$ref pattern format", "a string", lambda v: isinstance(v, str)),
        ("enum", "a list of at least one value", lambda v: isinstance(v, list) and bool(v)),
        ("required", "a list of strings", lambda v: _is_list(v, lambda name: isinstance(name, str))),
        ("allOf anyOf oneOf", "a list of at least one schema", lambda v: _is_list(v, _is_schema) and bool(v)),
        ("prefixItems", "a list of schemas", lambda v: _is_list(v, _is_schema)),
        ("items additionalProperties propertyNames", "a schema", _is_schema),
        ("properties patternProperties", "an object", lambda v: isinstance(v, dict)),
        ("minimum maximum exclusiveMinimum exclusiveMaximum", "a number", _is_number),
        ("multipleOf", "a number above 0", lambda v: _is_number(v) and v > 0),
        (
            "minLength maxLength minItems maxItems minProperties maxProperties",
            "a whole number, 0 or more",
            lambda v: _is_number(v) and v >= 0 and v % 1 == 0,
        ),
    ]
    for keyword in keywords.split()
}


@dataclass(frozen=True)
class Node:
    path: str  # a JSON pointer; equal paths mean equal schemas
    keywords: dict[str, Any] = field(compare=False)
    root: Any = field(compare=False)  # the document, which `$ref` points into

    @classmethod
    def read(cls, schema: object, path: str, root: object) -> Node:
        if not isinstance(schema, dict | bool):
            raise Unenforceable(f"The schema at {path} must be an object or a boolean.")
        if isinstance(schema, bool) or schema.get("not") in ({}, True):
            return cls(path, {} if schema is True else {"type": []}, root)
        node = cls(path, _modernized(schema), root)
        node._check()
        return node

    def refuse(self, keyword: str, reason: object) -> Unenforceable:
        return Unenforceable(f"The schema's `{keyword}` at {self.path} cannot be enforced: {reason}.")

    def child(self, *steps: str | int) -> Node:
        schema: Any = self.keywords
        for step in steps:
            schema = schema[step]
        escaped = (str(step).replace("~", "~0").replace("/", "~1") for step in steps)
        return Node.read(schema, "/".join([self.path, *escaped]), self.root)

    def children(self, keyword: str) -> list[Node]:
        return [self.child(keyword, index) for index in range(len(self.keywords.get(keyword, ())))]

    def added(self, keywords: dict[str, Any]) -> Node:
        """A further condition in this place, which the document does not hold."""
        return Node(f"{self.path}+{json.dumps(keywords)}", keywords, self.root)

    def referred(self) -> Node:
        reference = unquote(self.keywords["$ref"])
        if reference != "#" and not reference.startswith("#/"):
            raise self.refuse("$ref", "only pointers into the schema, like #/$defs/Name, are followed")
        schema = self.root
        try:
            for step in reference.split("/")[1:]:
                schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise self.refuse("$ref", f"nothing stands at {reference}") from None
        return Node.read(schema, reference, self.root)

    def without(self, *keywords: str) -> Node:
        return Node(self.path, {key: value for key, value in self.keywords.items() if key not in keywords}, self.root)

    def accepts(self, value: object) -> bool:
        # An empty registry, because the default one fetches remote references.
        validator = jsonschema.Draft202012Validator(
            self.root, registry=referencing.Registry(), format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )
        try:
            return not any(validator.descend(value, self.keywords))
        except (
            referencing.exceptions.Unresolvable,
            jsonschema.exceptions.UnknownType,
            AttributeError,
            TypeError,
            re.error,
        ):
            raise self.refuse("enum", "its values cannot be checked against the keywords beside it") from None

    def _check(self) -> None:
        for keyword, value in self.keywords.items():
            if keyword in _SHAPES and not _SHAPES[keyword][1](value):
                raise Unenforceable(f"The schema's `{keyword}` at {self.path} must be {_SHAPES[keyword][0]}.")
            if keyword in _REFUSED and not self._is_idle(keyword):
                raise self.refuse(keyword, "the server has no grammar for this keyword")
        if "$id" in self.keywords and self.path != "#" and '"$ref"' in json.dumps(self.keywords):
            raise self.refuse("$id", "it would change what the references below it mean")

    def _is_idle(self, keyword: str) -> bool:
        return keyword == "uniqueItems" and (not self.keywords[keyword] or self.keywords.get("maxItems") in (0, 1))


def _modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """Tuples and exclusive bounds of older drafts, as draft 2020-12 writes them."""
    keywords = dict(schema)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if "additionalItems" in keywords:
            keywords["items"] = keywords.pop("additionalItems")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords.pop(bound)
    return keywords
