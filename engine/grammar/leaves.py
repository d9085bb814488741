"""The schemas in a structure, as rules. One that is `expendable` is never the reason why a grammar fails."""

from typing import Any

from engine.grammar.lark import Rules, Unenforceable
from engine.grammar.probe import Probe
from engine.grammar.regular import grouped, lark_as_regex
from engine.grammar.schema.layout import DOCUMENT, LAYOUTS, Layout
from engine.grammar.schema.translate import Translation
from engine.grammar.spec import Structure

Waived = list[tuple[str, str, str]]  # each a keyword, its path and the reason

WHOLE = "*"  # in place of a keyword
_MOST_RULES = 10_000  # for one expendable schema
_MOST_RULES_IN_ALL = 40_000  # llguidance holds some tens of thousands


class Schemas:
    def __init__(self, rules: Rules, probe: Probe) -> None:
        self._rules = rules
        self._probe = probe
        self._translations: dict[Layout, Translation] = {}
        self._room = _MOST_RULES_IN_ALL

    def write(self, leaf: Structure, given_up: str | None) -> tuple[str, Waived]:
        """`given_up` is a reason to go without the schema, if it is expendable."""
        if not leaf.get("expendable"):
            return self._write(leaf, None)
        if not (reason := leaf.get("given_up") or given_up):
            before = self._rules.size
            try:
                written = self._write(leaf, min(_MOST_RULES, self._room))
            except RecursionError:
                reason = "it is nested too deeply"
            except Exception as error:  # a schema that nobody has checked may hold anything
                reason = str(error)[:300] or type(error).__name__
            else:
                self._room -= self._rules.size - before
                return written
        rule, _ = self._write({**leaf, "json_schema": True, "texts": None}, None)
        return rule, [(WHOLE, "#", str(reason))]

    def _write(self, leaf: Structure, most_rules: int | None) -> tuple[str, Waived]:
        layout, strict = layout_of(leaf), leaf.get("strict") is not False
        if layout not in self._translations:
            self._translations[layout] = Translation(self._rules, self._probe, layout)
        schema = leaf["json_schema"]
        match leaf.get("texts"):
            case {"member": str(member), "syntax": str(syntax), "source": str(source)}:
                schema = {"properties": {member: {"pattern": _pattern(syntax, source)}}}
        return self._translations[layout].write(schema, leaf.get("within", True), strict, _types(leaf), most_rules)


def layout_of(leaf: Structure) -> Layout:
    return LAYOUTS.get(str(leaf.get("layout")), DOCUMENT)


def _types(leaf: Structure) -> dict[str | None, Any]:
    match leaf.get("types"):
        case [dict(named), list(others)] if all(isinstance(each, list) for each in named.values()):
            return {**named, None: others}
    return {None: ["string"]}


def _pattern(syntax: str, source: str) -> str:
    try:
        if syntax not in ("regex", "lark"):
            raise Unenforceable("it is neither a regular expression nor Lark with a rule `start`")
        return f"^{grouped(source) if syntax == 'regex' else lark_as_regex(source)}$"
    except Unenforceable as error:
        raise Unenforceable(f"The grammar of the tool's text cannot be enforced: {error}.") from None
