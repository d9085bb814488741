"""What a request asks of its output, before it is compiled.

Every kind of constraint is held as one *structure*: a format of xgrammar's structural tags, such as
`{"type": "regex", "pattern": "a+"}`. So constraints compose, as tools and `response_format` do. The functions here
run in the router and check only shape and size; the rest is checked when the spec is compiled.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from engine.errors import RequestError
from engine.protocol import Grammar

MAX_BYTES = 1 << 20
_BYTE_ORDER_MARK = "\ufeff"  # a schema or grammar that came from a file may still have it
_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)
_GBNF = re.compile(r"^[ \t]*root(\[.*\])?\s*::=", re.MULTILINE)

Structure = dict[str, Any]
"""Any node may carry `param`, the request field to blame for a fault inside it. A schema's node may carry
`within`, a second schema that the document must meet, and `strict: false`, to waive what cannot be enforced.

The grammars of chat replies use more:

- On a schema: `layout`, which names one of `LAYOUTS`; for XML, `types`, those of the named parameters and of all
  others; `texts`, a grammar for one string member in the schema's place; and `expendable`, to go without the whole
  schema rather than fail, with `given_up` as the reason if that is settled already.
- On a regex, a choice or free text: `unlike`, texts that it may not start with.
- `{"type": "cut"}` ends a terminal, and a `separator` may be a structure.
"""


class Unenforced(NamedTuple):
    """A keyword that a schema which is not strict goes without."""

    param: str | None
    keyword: str
    path: str  # a JSON pointer into the schema
    reason: str


class Compiled(NamedTuple):
    grammar: Grammar
    unenforced: tuple[Unenforced, ...]


@dataclass(frozen=True)
class GrammarSpec:
    source: str  # the structure, as JSON
    param: str | None  # the request field to blame

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    @property
    def may_hold_gbnf(self) -> bool:
        return '"type":"grammar"' in self.source

    def relaxed(self, reason: str) -> "GrammarSpec | None":
        """The same without its expendable schemas, if it has any."""
        if '"expendable":true' not in self.source:
            return None
        return GrammarSpec(f'{{"type":"relaxed","reason":{json.dumps(reason)},"content":{self.source}}}', self.param)

    def as_part(self) -> Structure:
        """The structure, to be placed inside a larger one."""
        return {**json.loads(self.source), "param": self.param}


def from_structure(structure: Structure, param: str | None) -> GrammarSpec:
    source = bytearray()
    try:
        for part in json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).iterencode(structure):
            source += part.encode()
            _check_size(len(source), param)
    except RecursionError:
        raise RequestError("The schema or grammar is nested too deeply.", param) from None
    except ValueError:
        raise RequestError("The schema or grammar holds NaN, an infinity or a lone surrogate.", param) from None
    return GrammarSpec(source.decode(), param)


def from_json_schema(
    schema: dict[str, Any] | str | bool, param: str | None, strict: bool = True, within: object = True
) -> GrammarSpec:
    """A schema may also come as JSON text."""
    parsed = _parse(schema, "schema", param)
    if not isinstance(parsed, dict | bool):
        raise RequestError("A JSON schema must be an object or a boolean.", param)
    return from_structure({"type": "json_schema", "json_schema": parsed, "strict": strict, "within": within}, param)


def from_regex(text: str, param: str | None) -> GrammarSpec:
    return from_structure({"type": "regex", "pattern": text}, param)


def from_choice(strings: Sequence[str], param: str | None) -> GrammarSpec:
    if isinstance(strings, str) or not strings or not all(isinstance(string, str) for string in strings):
        raise RequestError("A choice must be a list of at least one string.", param)
    _check_size(sum(len(string) + 1 for string in strings), param)
    return from_structure({"type": "choice", "strings": list(strings)}, param)


def from_ebnf(text: str, param: str | None) -> GrammarSpec:
    """Takes GBNF, which starts at `root`, or Lark, which starts at `start`."""
    text = text.removeprefix(_BYTE_ORDER_MARK)
    if not text.strip():
        raise RequestError("The grammar is empty.", param)
    if _LARK.search(text) and not _GBNF.search(text):
        return from_structure({"type": "lark", "grammar": text}, param)
    return from_structure({"type": "grammar", "grammar": text}, param)


def from_structural_tag(tag: dict[str, Any] | str, param: str | None) -> GrammarSpec:
    """Takes `{"format": ...}`, or the older `{"structures": [{"begin", "schema", "end"}], "triggers": [...]}`."""
    match _parse(tag, "structural tag", param):
        case {"format": dict(structure)}:
            return from_structure(structure, param)
        case {"structures": list(structures), "triggers": list(triggers)}:
            tags = [_legacy_tag(structure, param) for structure in structures]
            return from_structure({"type": "triggered_tags", "triggers": triggers, "tags": tags}, param)
    raise RequestError("A structural tag needs either `format`, or `structures` and `triggers`.", param)


def _check_size(size: int, param: str | None) -> None:
    if size > MAX_BYTES:
        raise RequestError(f"The schema or grammar is larger than the limit of {MAX_BYTES >> 20} MiB.", param)


def _legacy_tag(structure: object, param: str | None) -> Structure:
    match structure:
        case {"begin": str(begin), "schema": schema, "end": str(end)}:
            return {"type": "tag", "begin": begin, "content": from_json_schema(schema, param).as_part(), "end": end}
    raise RequestError("Each of a structural tag's `structures` needs `begin`, `schema` and `end`.", param)


def _parse(value: object, noun: str, param: str | None) -> object:
    if not isinstance(value, str):
        return value
    _check_size(len(value), param)
    try:
        return json.loads(value.removeprefix(_BYTE_ORDER_MARK))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The {noun} is not valid JSON: {error}.", param) from None
