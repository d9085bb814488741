"""Rules for the value of an XML parameter. Nothing marks a string there, so no string may look like another value."""

from collections.abc import Callable, Collection, Iterator

from engine.grammar.lark import NOTHING, Rules
from engine.grammar.probe import Probe
from engine.grammar.schema.case import Case
from engine.grammar.schema.combinators import cases_of
from engine.grammar.schema.layout import PARAMETER_END, PYTHON_WORDS, brackets, scalar_pattern
from engine.grammar.schema.node import TYPES, Node
from engine.grammar.schema.strings import StringWriter


class ParameterWriter:
    """`as_json` gives the alternatives of those values of a case that have one of some types."""

    def __init__(
        self, rules: Rules, probe: Probe, strings: StringWriter, as_json: Callable[[Case, list[str]], Iterator[str]]
    ) -> None:
        self._rules = rules
        self._probe = probe
        self._strings = strings
        self._as_json = as_json
        self._end = rules.literal(PARAMETER_END + "\n")

    def write(self, nodes: tuple[Node, ...], types: Collection[str]) -> str:
        """The value and its end. `types` are those that the reader of the text will take the parameter to have."""
        rules, cases = self._rules, cases_of(nodes)
        others = [kind for kind in TYPES if kind in types and kind != "string"]
        runs = [run for case in cases for run in self._as_json(case, others)]
        terminals = [run for run in runs if run.startswith("T") and " " not in run]
        # One terminal with the end, since a string could run on past the end of a number.
        flat = rules.either(self._scalars(rules.either(*terminals), types), self._texts(cases, types))
        return rules.add(*(f"{run} {self._end}" for run in runs if run not in terminals), rules.concat(flat, self._end))

    def _scalars(self, scalars: str, types: Collection[str]) -> str:
        rules = self._rules
        if scalars == NOTHING:
            return NOTHING
        words = [rules.literal(word) for word, meant in PYTHON_WORDS.items() if self._probe.matches(scalars, meant)]
        return self._probe.settled(rules.both(rules.either(scalars, *words), rules.regex(scalar_pattern(types))))

    def _texts(self, cases: list[Case], types: Collection[str]) -> str:
        if "string" not in types:
            return NOTHING
        rules, strings = self._rules, self._strings
        texts = rules.either(*(strings.body(case) for case in cases if "string" in case.allowed_types()))
        if set(types) != {"string"}:
            opened = rules.concat(rules.either(*map(rules.literal, brackets(types))), strings.patterns.anything)
            texts = rules.without(texts, rules.either(rules.regex(scalar_pattern(types)), opened))
        return strings.before(PARAMETER_END, texts)
