"""Why a grammar rejects a valid document."""

import contextlib
import json
import re
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from engine.grammar.schema.document import Document
from test_support.spelling import Speller


class Cause(StrEnum):
    LAYOUT = "for layout"
    ORDER = "for the order of members"
    UNNAMED = "for members that the schema does not name"
    VALUE = "for a value's sake"


def cause_of(speller: Speller, schema: Any, document: Any) -> Cause:
    """The least that must change for the grammar to take the document."""
    if speller.can_write(document, any_order=False):
        return Cause.LAYOUT
    if speller.can_write(document, any_order=True):
        return Cause.ORDER
    named = _named_part(document, [schema], Document(schema, False, lambda pattern, text: True))
    return (
        Cause.UNNAMED
        if json.dumps(named) != json.dumps(document) and speller.can_write(named, any_order=True)
        else Cause.VALUE
    )


def _named_part(value: Any, schemas: list[Any], root: Document) -> Any:
    """The value, less the members that no schema of their object names, where any describes the object."""
    applied = list(_applied(schemas, root, set()))
    if isinstance(value, list):
        return [_named_part(item, [_item(each, index) for each in applied], root) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    described = any("properties" in each or "patternProperties" in each for each in applied)
    kept = {}
    for name, member in value.items():
        own = [each for schema in applied for each in _member(schema, name)]
        if own or not described:
            kept[name] = _named_part(member, own, root)
    return kept


def _item(schema: dict[str, Any], index: int) -> Any:
    listed = schema["items"] if isinstance(schema.get("items"), list) else schema.get("prefixItems", [])
    return listed[index] if index < len(listed) else schema.get("additionalItems", schema.get("items"))


def _member(schema: dict[str, Any], name: str) -> Iterator[Any]:
    if name in (schema.get("properties") or {}):
        yield schema["properties"][name]
    elif isinstance(schema.get("required"), list) and name in schema["required"]:
        yield True
    elif schema.get("additionalProperties", False) is not False:
        yield schema["additionalProperties"]
    for pattern, each in (schema.get("patternProperties") or {}).items():
        with contextlib.suppress(re.error):
            if re.search(pattern, name):
                yield each


def _applied(schemas: list[Any], root: Document, seen: set[int]) -> Iterator[dict[str, Any]]:
    for schema in schemas:
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            parts = [part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword) or ()]
            if isinstance(schema.get("$ref"), str):
                with contextlib.suppress(LookupError):
                    parts.append(root.resolve(schema["$ref"], schema)[1])
            yield from _applied(parts, root, seen)
