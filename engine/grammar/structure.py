"""Prepares a spec's structure for xgrammar: schemas and regular expressions become EBNF, and the rest is checked."""

from typing import Any

from engine.errors import RequestError
from engine.grammar.ebnf import Rules, Unenforceable
from engine.grammar.regular.pattern import whole_match
from engine.grammar.regular.rules import RegularWriter
from engine.grammar.schema.translate import schema_to_ebnf
from engine.grammar.spec import Structure

_NESTED = ("content", "elements", "tags", "rules", "begin", "end")
_MARKERS = ("begin", "end", "value", "separator", "triggers", "token", "trigger_tokens", "rules")
_SCHEMA_DEFAULTS = {"style": "json", "any_order": False, "excludes": []}


class Lowering:
    """`markers` gathers the fixed texts and token ids of the structure, which may name special tokens."""

    def __init__(self) -> None:
        self.markers: set[str | int] = set()

    def lower(self, value: Any, param: str | None) -> Any:
        if isinstance(value, list):
            return [self.lower(item, param) for item in value]
        if not isinstance(value, dict):
            return value
        if isinstance(value.get("param"), str):
            param = value["param"]
        try:
            structure = _translate(value)
        except Unenforceable as error:
            raise RequestError(str(error), param) from None
        self._gather([structure.get(key) for key in _MARKERS])
        return {key: self.lower(item, param) if key in _NESTED else item for key, item in structure.items()}

    def _gather(self, value: object) -> None:
        if isinstance(value, list):
            for item in value:
                self._gather(item)
        elif isinstance(value, str | int):
            self.markers.add(value)


def _translate(structure: Structure) -> Structure:
    for option in ("max_tokens", "max_chars"):
        if structure.get(option) is not None:
            raise Unenforceable(f"`{option}` in a structural tag is not supported.")
    match structure:
        case {"type": "qwen_xml_parameter"}:
            raise Unenforceable("`qwen_xml_parameter` in a structural tag is not supported.")
        case {"json_schema": schema}:
            for option, default in _SCHEMA_DEFAULTS.items():
                if structure.get(option) not in (None, default):
                    raise Unenforceable(f"`{option}` beside a schema in a structural tag is not supported.")
            return {"type": "grammar", "grammar": schema_to_ebnf(schema, structure.get("within", True))}
        case {"type": "regex", "pattern": str(pattern)}:
            return {"type": "grammar", "grammar": _regex_to_ebnf(pattern)}
    return structure


def _regex_to_ebnf(pattern: str) -> str:
    rules = Rules()
    try:
        ebnf = rules.render(RegularWriter(rules, quoted=False).write([whole_match(pattern)]))
    except Unenforceable as error:
        raise Unenforceable(f"The regex cannot be enforced: {error}.") from None
    if ebnf is None:
        raise Unenforceable("The regex matches no text.")
    return ebnf
