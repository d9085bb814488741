"""A whole schema: where its references lead, and which of its keywords are not enforced."""

import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema
import referencing

from engine.grammar.lark import Unenforceable

_OLD_DRAFT = re.compile(r"draft-0[3-7]\b")


class Document:
    """`finds` says whether a pattern matches in a text. Unless `strict`, what cannot be enforced goes to `waived`."""

    def __init__(self, root: Any, strict: bool, finds: Callable[[str, str], bool]) -> None:
        self.root = root
        self.finds = finds
        self.waived: dict[tuple[str, str], str] = {}  # by keyword and path, the reason
        self.is_old = isinstance(root, dict) and bool(_OLD_DRAFT.search(str(root.get("$schema"))))
        self._strict = strict

    def waive(self, keyword: str, path: str, reason: object) -> None:
        if self._strict:
            raise Unenforceable(f"The schema's `{keyword}` at {path} cannot be enforced: {reason}.")
        self.waived.setdefault((keyword, path), str(reason))

    def resolve(self, reference: str, holder: object) -> tuple[str, Any]:
        """The path and the schema that `reference` in `holder` means. Raises `LookupError`, and fetches nothing."""
        bases, places = self._index
        try:
            address, fragment = urldefrag(_joined(bases.get(id(holder), ""), reference))
        except ValueError:
            raise LookupError(reference) from None
        if fragment and not fragment.startswith("/"):
            return places[f"{address}#{fragment}"]
        try:
            return _follow(*places[address], unquote(fragment))
        except LookupError:
            if not reference.startswith("#"):
                raise
            return _follow("#", self.root, unquote(fragment))  # many authors do not mean an `$id` to move the base

    @cached_property
    def validator(self) -> Any:
        def pattern(validator: object, pattern: str, value: object, schema: object) -> Iterator[Exception]:
            if isinstance(value, str) and not self.finds(pattern, value):
                yield jsonschema.ValidationError("no match")

        def multiple_of(validator: Any, step: float, value: object, schema: object) -> Iterator[Exception]:
            if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):  # in decimal
                yield jsonschema.ValidationError("no multiple")

        latest = jsonschema.Draft202012Validator
        # An empty registry, because the default one fetches remote references.
        extended = jsonschema.validators.extend(latest, {"pattern": pattern, "multipleOf": multiple_of})
        return extended(self.root, registry=referencing.Registry(), format_checker=latest.FORMAT_CHECKER)

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[str, tuple[str, Any]]]:
        """The base address of each object, by its identity; and by each `$id` and anchor, its path and schema."""
        bases: dict[int, str] = {}
        places = {"": ("#", self.root)}
        waiting = [("#", self.root, "")]
        for path, value, base in waiting:
            if isinstance(value, dict):
                if isinstance(name := value.get("$id", value.get("id") if self.is_old or path == "#" else None), str):
                    places.setdefault(_joined(base, name).rstrip("#"), (path, value))
                    base = _joined(base, name).partition("#")[0]
                if isinstance(anchor := value.get("$anchor"), str):
                    places.setdefault(f"{base}#{anchor}", (path, value))
                bases[id(value)] = base
            steps = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
            waiting += [(pointer(path, step), each, base) for step, each in steps if isinstance(each, dict | list)]
        return bases, places


def pointer(path: str, *steps: str | int) -> str:
    return "/".join([path, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])


def _joined(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _follow(path: str, schema: Any, fragment: str) -> tuple[str, Any]:
    try:
        for step in fragment.split("/")[1:]:
            schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
    except (TypeError, ValueError):
        raise LookupError(fragment) from None
    return path + fragment, schema
