"""The ways in which a value is spelled: as JSON, or as some models write a call's arguments."""

import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_JSON_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|[,:] |[\w.+-]+|.', re.DOTALL)


def json_tokens(text: str) -> list[str]:
    """The text, cut as a document's terminals would cut it."""
    return _JSON_TOKEN.findall(text)


class Layout(NamedTuple):
    any_order: bool  # of an object's members
    opening: str = "{"
    comma: str = ", "
    closing: str = "}"
    quote: str | None = '"'  # any other than JSON's encloses text without escapes
    bare_key: str | None = None  # a pattern for the names that stand between `around_key`, and not in quotes
    around_key: tuple[str, str] = ("", ": ")

    @property
    def escapes(self) -> bool:
        return self.quote == '"'

    def key(self, name: str) -> list[str]:
        """The terminals' texts before a member's value; none if the name cannot be spelled."""
        before, after = self.around_key
        if self.bare_key and re.fullmatch(self.bare_key, name):
            return [before + name + after]
        return [*self.tokens(name), after] if self.can_spell(name) else []

    def can_spell(self, value: object) -> bool:
        if self.escapes or not isinstance(value, str | list | dict):
            return True
        if isinstance(value, str):
            return self.quote is not None and self.quote not in value
        return all(map(self.can_spell, [*value, *value.values()] if isinstance(value, dict) else value))

    def tokens(self, value: object) -> Iterator[str]:
        """The texts of a value's terminals."""
        if self.escapes or not isinstance(value, str | list | dict):
            yield from json_tokens(json.dumps(value, ensure_ascii=False))
        elif isinstance(value, str):
            yield f"{self.quote}{value}{self.quote}"
        else:
            is_object = isinstance(value, dict)
            yield self.opening if is_object else "["
            for index, each in enumerate(value):
                yield from [self.comma] if index else []
                yield from (
                    [*self.key(each), *self.tokens(value[each])] if isinstance(value, dict) else self.tokens(each)
                )
            yield self.closing if is_object else "]"


DOCUMENT = Layout(any_order=False)
JSON = Layout(any_order=True)
GEMMA = Layout(any_order=True, comma=",", quote='<|"|>', bare_key=r"[^{}\[\],:<]+", around_key=("", ":"))
# Only the outermost object is XML. A value is a bare text or JSON, and ends with `PARAMETER_END` and a line feed.
XML = Layout(True, "", "", "</function>", None, r"[^<>\n]+", ("<parameter=", ">\n"))
PARAMETER_END = "\n</parameter>"
LAYOUTS = {"json": JSON, "gemma": GEMMA, "xml": XML}

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Jinja prints these, so models have learned them
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
}
_BRACKETS = {"object": "{", "array": "["}


def scalar_pattern(types: Collection[str]) -> str:
    """The texts that are read as JSON, and not as a string, in an XML parameter of these types."""
    return "|".join(pattern for kind, pattern in _SCALARS.items() if kind in types) or r"[^\s\S]"


def brackets(types: Collection[str]) -> tuple[str, ...]:
    """So is any text that starts with one of these."""
    return tuple(bracket for kind, bracket in _BRACKETS.items() if kind in types)
