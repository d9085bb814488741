"""One schema within a document, with its keywords checked."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jsonschema
import referencing.exceptions

from engine.grammar.lark import Unenforceable
from engine.grammar.schema.document import Document, pointer

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
MENTIONED = "$mentioned"  # names of members that may be written, as far as the other keywords allow

# The standard's other assertions, each with the type that it speaks of. Any keyword that is neither here nor in
# `_SHAPES` is an annotation.
_BEYOND_GRAMMARS = {
    **dict.fromkeys(["not", "if", "$dynamicRef", "$recursiveRef"]),
    **dict.fromkeys(["contains", "uniqueItems", "unevaluatedItems"], "array"),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"], "object"),
}
_LINKS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_UNCHECKABLE = (
    referencing.exceptions.Unresolvable,
    jsonschema.exceptions.UnknownType,
    AttributeError,
    TypeError,
    re.error,
    Unenforceable,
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
        (f"required {MENTIONED}", "a list of strings", lambda v: _is_list(v, lambda name: isinstance(name, str))),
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
    document: Document = field(compare=False)
    source: object = field(default=None, compare=False)  # the schema as the document holds it

    @classmethod
    def read(cls, schema: object, path: str, document: Document) -> Node:
        if not isinstance(schema, dict | bool):
            document.waive("type", path, "a schema must be an object or a boolean")
            return cls(path, {}, document)
        if isinstance(schema, bool) or schema.get("not") in ({}, True):
            return cls(path, {} if schema is True else {"type": []}, document)
        keywords = _modernized(schema, document.is_old)
        for keyword, value in list(keywords.items()):
            if keyword in _SHAPES and not _SHAPES[keyword][1](value):
                document.waive(keyword, path, f"it must be {_SHAPES[keyword][0]}")
                del keywords[keyword]
        for keyword in [keyword for keyword in keywords if keyword in _BEYOND_GRAMMARS]:
            if not _is_idle(keyword, keywords):
                document.waive(keyword, path, "the server has no grammar for this keyword")
        return cls(path, keywords, document, schema)

    @property
    def assertions(self) -> list[str]:
        """Its keywords, less the annotations."""
        return [key for key in self.keywords if key in _SHAPES or key in _BEYOND_GRAMMARS or key == "const"]

    @property
    def asserts(self) -> bool:
        """Whether it says anything itself, apart from the schemas that it refers to or combines."""
        return not _LINKS.issuperset(self.assertions)

    def waive(self, keyword: str, reason: object) -> None:
        """Go on without a keyword, or raise `Unenforceable` if the schema is strict."""
        self.document.waive(keyword, self.path, reason)

    def child(self, *steps: str | int) -> Node:
        schema: Any = self.keywords
        for step in steps:
            schema = schema[step]
        return Node.read(schema, pointer(self.path, *steps), self.document)

    def children(self, keyword: str) -> list[Node]:
        return [self.child(keyword, index) for index in range(len(self.keywords.get(keyword, ())))]

    def added(self, keywords: dict[str, Any]) -> Node:
        """A further condition in this place, which the document does not hold."""
        return Node(f"{self.path}+{json.dumps(keywords)}", keywords, self.document)

    def referred(self) -> list[Node]:
        if "$ref" not in self.keywords:
            return []
        try:
            path, schema = self.document.resolve(self.keywords["$ref"], self.source)
        except LookupError:
            self.waive("$ref", f"nothing in the schema stands at {self.keywords['$ref'][:200]}, and nothing is fetched")
            return []
        return [Node.read(schema, path, self.document)]

    def without(self, *keywords: str) -> Node:
        return replace(self, keywords={key: value for key, value in self.keywords.items() if key not in keywords})

    def accepts(self, value: object) -> bool:
        if not self.assertions:
            return True
        try:
            return not any(self.document.validator.descend(value, self.keywords))
        except _UNCHECKABLE:
            self.waive("enum", "its values cannot be checked against the keywords beside it")
            return True


def _is_idle(keyword: str, keywords: dict[str, Any]) -> bool:
    """Whether a keyword plainly says nothing."""
    value, kind, types = keywords[keyword], _BEYOND_GRAMMARS[keyword], keywords.get("type", TYPES)
    match keyword:
        case _ if kind and kind not in types:
            return True
        case "if":
            return "then" not in keywords and "else" not in keywords
        case "uniqueItems":
            return not value or keywords.get("maxItems") in (0, 1)
        case "unevaluatedProperties" | "unevaluatedItems":
            return value is True or value == {}
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return value == {}
    return keyword == "not" and value is False


def _modernized(schema: dict[str, Any], is_old: bool) -> dict[str, Any]:
    """The schema as draft 2020-12 writes it. A keyword whose value is null is absent, as in the rest of a request."""
    if is_old and isinstance(schema.get("$ref"), str):
        # Up to draft 7 nothing beside a reference counts, though the members named there are surely wanted.
        lists = (
            names for keyword in ("properties", "required") if isinstance(names := schema.get(keyword), dict | list)
        )
        mentioned = [name for names in lists for name in names if isinstance(name, str)]
        return {"$ref": schema["$ref"]} | ({MENTIONED: mentioned} if mentioned else {})
    keywords = {keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"}
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if "additionalItems" in keywords:
            keywords["items"] = keywords.pop("additionalItems")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords.pop(bound)
    return keywords
