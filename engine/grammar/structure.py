"""From a spec's structure to rules.

Free text runs on into whatever follows it, which a greedy lexer could not tell apart. So the structure is written
from its end to its start, and everything regular up to the next schema or recursive grammar joins one terminal.
"""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llguidance

from engine.errors import RequestError
from engine.grammar.lark import EMPTY, NOTHING, Rules, Unenforceable, by_start, counted
from engine.grammar.leaves import Schemas, layout_of
from engine.grammar.parser import explain
from engine.grammar.pattern import Patterns
from engine.grammar.probe import Probe
from engine.grammar.schema.layout import json_tokens
from engine.grammar.spec import Structure, Unenforced

_UNSUPPORTED = {"max_tokens": None, "max_chars": None, "style": "json", "any_order": False}  # but for these values
_LARK_TOKEN = re.compile(
    r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])*/|<\[(?P<id>\d+)\]>|(?P<name><[^\s<>\[][^\s<>]*>)'
)
_LARK_OPTION = re.compile(r"^\s*\??[\w-]+\s*\[[^\]]*\b(max_tokens|stop|temperature)\s*=", re.MULTILINE)
_MOST_COPIES = 64  # of a repeated part that are written out
_MOST_WAYS = 512  # since each optional part doubles them
_MOST_TERMINALS = 32  # at one place; a mask takes work for each of them and each byte


class _Way(NamedTuple):
    """One way to finish the text: a fixed text, a terminal, and then a rule."""

    text: str = ""
    terminal: str = EMPTY
    rule: str = ""


class _Ends(NamedTuple):
    """What ends the enclosing tag, and so cannot stand in its free text."""

    texts: Sequence[str] = ()
    tokens: Sequence[int] = ()


class _Place(NamedTuple):
    param: str | None
    ends: _Ends = _Ends()
    given_up: str | None = None  # why expendable schemas are not enforced


_Ways = list[_Way]
_Part = Callable[[_Ways], _Ways]  # puts something before the ways that follow it


class Lowering:
    """`markers` gathers the fixed texts and token ids of the structure, which may name special tokens."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.markers: set[str | int] = set()
        self.unenforced: list[Unenforced] = []
        self.may_be_ambiguous = False
        self._token_bytes = token_bytes
        self._rules = Rules()
        self._probe = Probe(self._rules)
        self._patterns = Patterns(self._rules, self._probe, quoted=False)
        self._schemas = Schemas(self._rules, self._probe)
        self._symbols: dict[int, str] = {}  # by a leaf's identity, since a loop writes its body more than once
        self._finishes: dict[tuple[_Way, ...], str] = {}
        self._leaders: dict[str, str] = {}  # what each way's rule begins with

    def lark(self, structure: Structure, param: str | None) -> str:
        root = self._rule(self._write(structure, [_Way()], _Place(param)))
        if root in self._rules.dead_ends(root):
            raise RequestError("No text meets the structural tag.", param)
        return self._rules.render(root)

    def _write(self, structure: Any, rest: _Ways, place: _Place) -> _Ways:
        if not isinstance(structure, dict):
            raise RequestError("Each format of a structural tag must be an object.", place.param)
        if isinstance(structure.get("param"), str):
            place = place._replace(param=structure["param"])
        try:
            for option, default in _UNSUPPORTED.items():
                if structure.get(option) not in (None, default):
                    raise Unenforceable(f"`{option}` in a structural tag is not supported.")
            return list(dict.fromkeys(self._format(structure, rest, place)))
        except Unenforceable as error:
            raise RequestError(str(error), place.param) from None

    def _format(self, structure: Structure, rest: _Ways, place: _Place) -> _Ways:
        def part(*formats: Any) -> _Part:
            return lambda rest: [way for each in formats for way in self._write(each, rest, place)]

        once, some = structure.get("stop_after_first"), int(bool(structure.get("at_least_one")))
        unlike = _texts(structure, "unlike")
        match {"type": _implied_type(structure)} | structure:
            case {"type": "const_string", "value": str(text)}:
                return self._text(text, rest)
            case (
                {"type": "json_schema", "json_schema": _}
                | {"type": "regex", "pattern": str()}
                | {"type": "grammar" | "lark", "grammar": str()}
            ):
                if id(structure) not in self._symbols:
                    self._symbols[id(structure)] = self._leaf(structure, place)
                return self._symbol(self._unlike(self._symbols[id(structure)], unlike), rest)
            case {"type": "cut"}:
                return [_Way(rule=self._rule(rest))]
            case {"type": "relaxed", "reason": str(reason), "content": content}:
                return self._write(content, rest, place._replace(given_up=reason))
            case {"type": "choice", "strings": [_, *_]}:
                listed = self._rules.either(*map(self._rules.literal, _texts(structure, "strings", empty=True)))
                return self._symbol(self._unlike(listed, unlike), rest)
            case {"type": "any_text"}:
                return self._free_text([*_texts(structure, "excludes"), *place.ends.texts], rest, unlike)
            case {"type": "token", "token": token}:
                return self._symbol(self._rules.tokens([self._token(token, named=True)]), rest)
            case {"type": "exclude_token" | "any_tokens" as kind}:
                return self._free_tokens(self._excluded_tokens(structure, place), kind == "any_tokens", rest)
            case {"type": "sequence", "elements": [_, *_] as elements}:
                for element in reversed(elements):
                    rest = part(element)(rest)
                return rest
            case {"type": "or", "elements": [_, *_] as elements}:
                return part(*elements)(rest)
            case {"type": "optional" | "star" | "plus" as kind, "content": content}:
                return self._repeat(part(content), int(kind == "plus"), 1 if kind == "optional" else math.inf, rest)
            case {"type": "repeat", "min": int(low), "max": int(high), "content": content} if low >= 0 and (
                high == -1 or low <= high
            ):
                return self._repeat(part(content), low, math.inf if high == -1 else high, rest)
            case {"type": "tag", "begin": str() | dict(), "content": _, "end": str() | dict() | [_, *_]}:
                return self._tag(structure, rest, place)
            case {"type": "tags_with_separator", "tags": [_, *_] as tags, "separator": str() | dict() as separator}:
                between = part({"value": separator} if isinstance(separator, str) else separator)
                more = self._repeat(lambda rest: between(part(*tags)(rest)), 0, 0 if once else math.inf, rest)
                return part(*tags)(more) + ([] if some else rest)
            case {"type": "triggered_tags" | "token_triggered_tags", "tags": [_, *_] as tags}:
                free = self._between(structure, _triggers(structure, tags), place)
                if not some:
                    return self._dispatch(free, part(*tags), not once, rest)
                return part(*tags)(rest if once else self._dispatch(free, part(*tags), True, rest))
            case {"type": "dispatch" | "token_dispatch" as kind, "rules": [_, *_] as pairs} if all(
                isinstance(pair, list) and len(pair) == 2 for pair in pairs
            ):
                begin = (lambda text: text) if kind == "dispatch" else (lambda token: {"type": "token", "token": token})
                tags = [{"begin": begin(trigger), "content": content, "end": ""} for trigger, content in pairs]
                free = self._between(structure, [trigger for trigger, _ in pairs], place)
                return self._dispatch(free, part(*tags), structure.get("loop", True), rest)
        kind = str(structure.get("type"))[:40]
        raise Unenforceable(f"The structural tag's format of type `{kind}` is unknown, or lacks a field that it needs.")

    def _unlike(self, symbol: str, starts: Sequence[str]) -> str:
        """A terminal, less its texts that have one of these starts."""
        if symbol.startswith("r") or not starts:
            return symbol
        taken = self._rules.concat(self._rules.one_of(starts), self._patterns.anything)
        return self._probe.settled(self._rules.without(symbol, taken))

    def _leaf(self, structure: Structure, place: _Place) -> str:
        if "json_schema" in structure:
            if structure.get("excludes"):
                raise Unenforceable("`excludes` beside a schema in a structural tag is not supported.")
            rule, waived = self._schemas.write(structure, place.given_up)
            self.unenforced += [Unenforced(place.param, *each) for each in waived]
            if not (layout := layout_of(structure)).escapes:
                self.markers.add(layout.quote or "")
            return rule
        if "pattern" in structure:
            try:
                terminal = self._probe.settled(self._patterns.whole_match(structure["pattern"]))
            except Unenforceable as error:
                raise Unenforceable(f"The regex cannot be enforced: {error}.") from None
            if terminal == NOTHING:
                raise Unenforceable("The regex matches no text.")
            return terminal
        text = structure["grammar"]
        if "lark" in (structure.get("type"), structure.get("syntax")):
            if option := _LARK_OPTION.search(text):
                raise Unenforceable(f"`{option[1]}` on a grammar's rule is not supported.")
            if fault := llguidance.LLMatcher.validate_grammar(text):
                raise Unenforceable(f"The grammar is not valid: {explain(fault)}")
            self.markers.add(text)
            self.may_be_ambiguous = True
            return self._rules.foreign(f"%lark {{\n{_LARK_TOKEN.sub(self._by_id, text)}\n}}")
        from engine.grammar.gbnf import Gbnf  # xgrammar brings torch, and only GBNF needs it

        grammar = Gbnf(text, self._rules, self._patterns)
        self.markers |= grammar.tokens
        self.may_be_ambiguous |= grammar.symbol.startswith("r")
        return grammar.symbol

    def _by_id(self, found: re.Match[str]) -> str:
        """llguidance takes special tokens for plain text here, so it cannot look them up by name."""
        if not (found["id"] or found["name"]):
            return found[0]
        return f"<[{self._token(found['name'] or int(found['id']), named=True)}]>"

    def _rule(self, ways: _Ways) -> str:
        if (key := tuple(ways)) not in self._finishes:  # every tool has the same ways after it
            self._finishes[key] = self._new_rule(ways)
        return self._finishes[key]

    def _new_rule(self, ways: _Ways) -> str:
        # A fixed text that begins as a rival document does must be cut like it, or it would win for being longer.
        rivalled = any(way.rule and self._head(way) == EMPTY for way in ways)
        if len(ways) > _MOST_TERMINALS and not rivalled:
            ways = self._fewer(ways)
        cut = [json_tokens(way.text) if rivalled and way.text.startswith(("{", "[")) else [way.text] for way in ways]
        runs = (
            [*map(self._rules.literal, pieces[:-1]), self._yielding(way._replace(text=pieces[-1])), way.rule]
            for way, pieces in zip(ways, cut, strict=True)
        )
        return self._rules.add(*map(" ".join, runs))

    def _fewer(self, ways: _Ways) -> _Ways:
        """Ways that start alike share a terminal. Where free text could run on past it, those that end alike do."""
        if any(not way.text and way.terminal != EMPTY for way in ways):
            groups: dict[str, _Ways] = {}
            for way in ways:
                groups.setdefault(way.rule, []).append(way)
            return [
                _Way("", self._rules.either(*map(self._yielding, group)), self._rules.add(rule) if rule else "")
                for rule, group in groups.items()
            ]
        fewer = []
        for shared, group in by_start(ways, lambda way: way.text):
            rests = [way._replace(text=way.text[len(shared) :]) for way in group]
            fewer += [_Way(shared, rule=self._rule(rests))] if shared and len(group) > 1 else group
        return fewer

    def _head(self, way: _Way) -> str:
        return self._rules.concat(self._rules.literal(way.text), way.terminal)

    def _yielding(self, way: _Way) -> str:
        """The head, which ends where its rule can begin. Else `.*` would swallow the document after it."""
        rules, head, extended = self._rules, self._head(way), self._patterns.extended
        if way.terminal == EMPTY or way.rule not in self._leaders:
            return head
        with contextlib.suppress(Unenforceable):  # the probe knows no tokens, and no text runs on into those
            if self._probe.first_bytes(rules.both(head, extended(head))):
                first = sorted(chr(byte) for byte in self._probe.first_bytes(self._leaders[way.rule]) if byte < 0x80)
                return rules.without(head, extended(head, rules.either(*map(rules.literal, first))))
        return head

    def _text(self, text: str, rest: _Ways) -> _Ways:
        self.markers.add(text)
        return [_Way(text + later, terminal, rule) for later, terminal, rule in rest]

    def _symbol(self, symbol: str, rest: _Ways) -> _Ways:
        if symbol.startswith("r"):
            rule = self._rules.add(f"{symbol} {self._rule(rest)}")
            if symbol in self._symbols.values():
                self._leaders[rule] = symbol
            return [_Way(rule=rule)]
        heads: dict[str, list[str]] = {}
        for way in rest:
            heads.setdefault(way.rule, []).append(self._head(way))
        return [_Way("", self._rules.concat(symbol, self._rules.either(*each)), rule) for rule, each in heads.items()]

    def _free_text(self, excluded: Sequence[str], rest: _Ways, unlike: Sequence[str] = ()) -> _Ways:
        if not excluded and any(way.rule and self._head(way) == EMPTY for way in rest):
            # Nothing marks where the text ends, so the parser must be free to end it after any character.
            self.may_be_ambiguous = True
            return self._symbol(self._rules.add(counted(self._patterns.character, 0, math.inf)), rest)
        # The text is over once an excluded one is whole. Ending the terminal there lets all tools share it.
        for marker in excluded:
            marked = [way._replace(text=way.text[len(marker) :]) for way in rest if way.text.startswith(marker)]
            if len(marked) > 1:
                rest = [way for way in rest if not way.text.startswith(marker)] + [
                    _Way(marker, rule=self._rule(marked))
                ]
        return self._symbol(self._unlike(self._patterns.avoiding(excluded), unlike), rest)

    def _free_tokens(self, excluded: Sequence[int], many: bool, rest: _Ways) -> _Ways:
        one = self._rules.tokens(excluded, negated=True)
        return self._symbol(self._rules.add(counted(one, 0, math.inf)) if many else one, rest)

    def _repeat(self, part: _Part, low: int, high: float, rest: _Ways) -> _Ways:
        if (low, high) == (0, 1) and len(rest) <= _MOST_WAYS:  # this keeps fixed texts fixed, so they can still be cut
            return part(rest) + rest
        alone = part([_Way()])
        if not any(way.rule for way in alone):
            return self._symbol(self._rules.repeat(self._rules.either(*map(self._head, alone)), low, high), rest)
        if max(low, 0 if high == math.inf else high) > _MOST_COPIES:
            return self._symbol(self._rules.add(counted(self._rule(alone), low, high)), rest)
        ways = rest
        if high == math.inf:
            ways = self._loop(part, rest)
        else:
            for _ in range(int(high) - low):
                ways = part(ways) + rest
        for _ in range(low):
            ways = part(ways)
        return ways

    def _loop(self, part: _Part, rest: _Ways) -> _Ways:
        again = self._rules.reserve()
        turns = part([_Way(rule=again)])
        regular = self._rules.either(*(self._head(way) for way in turns if way.rule == again))
        ways = [way for way in turns if way.rule != again] + rest
        if regular != NOTHING:
            ways = self._symbol(self._rules.repeat(regular, 0, math.inf), ways)
        self._rules.define(again, [self._rule(ways)])
        return ways

    def _tag(self, tag: Structure, rest: _Ways, place: _Place) -> _Ways:
        begin, end = tag["begin"], tag["end"]
        if isinstance(end, dict):
            rest, ends = self._write(end, rest, place), _Ends(tokens=[self._token(end.get("token"))])
        else:
            texts = _texts({"end": end if isinstance(end, list) else [end]}, "end", empty=True)
            rest, ends = [way for text in texts for way in self._text(text, rest)], _Ends(list(filter(None, texts)))
        ways = self._write(tag["content"], rest, place._replace(ends=ends) if any(ends) else place)
        return self._text(begin, ways) if isinstance(begin, str) else self._write(begin, ways, place)

    def _between(self, structure: Structure, triggers: list[Any], place: _Place) -> _Part:
        """The free text or tokens between tags."""
        if structure.get("type", "").startswith("token_"):
            tokens = [*map(self._token, triggers), *self._excluded_tokens(structure, place)]
            return lambda rest: self._free_tokens(tokens, True, rest)
        texts = [*_texts({"triggers": triggers}, "triggers"), *_texts(structure, "excludes"), *place.ends.texts]
        return lambda rest: self._free_text(texts, rest)

    def _dispatch(self, free: _Part, tags: _Part, loop: bool, rest: _Ways) -> _Ways:
        if not loop:
            return free(tags(rest) + rest)
        return self._loop(lambda rest: free(tags(rest)), free(rest))

    def _excluded_tokens(self, structure: Structure, place: _Place) -> list[int]:
        listed = structure.get("exclude_tokens") or []
        return [*map(self._token, listed if isinstance(listed, list) else [None]), *place.ends.tokens]

    def _token(self, token: object, named: bool = False) -> int:
        if isinstance(token, str) and token.encode() in self._token_bytes:
            token = self._token_bytes.index(token.encode())
        if not isinstance(token, int) or not 0 <= token < len(self._token_bytes):
            raise Unenforceable(f"The grammar names {str(token)[:40]!r}, which is no token of this model.")
        self.markers.update([token] if named else [])
        return token


def _implied_type(structure: Structure) -> str | None:
    fields = {"begin": "tag", "value": "const_string", "json_schema": "json_schema", "elements": "sequence"}
    fields |= {"triggers": "triggered_tags", "separator": "tags_with_separator"}
    return next((kind for field, kind in fields.items() if field in structure), None)


def _texts(structure: Structure, field: str, empty: bool = False) -> list[str]:
    texts = structure.get(field) or []
    if not isinstance(texts, list) or not all(isinstance(text, str) and (text or empty) for text in texts):
        raise Unenforceable(f"`{field}` in a structural tag must be a list of texts.")
    return texts


def _triggers(structure: Structure, tags: list[Any]) -> list[Any]:
    if structure.get("type") == "token_triggered_tags":
        triggers = structure.get("trigger_tokens")
        if not isinstance(triggers, list) or not triggers:
            raise Unenforceable("`trigger_tokens` in a structural tag must be a list of tokens.")
        return triggers
    texts = _texts(structure, "triggers")
    for begin in (tag.get("begin") if isinstance(tag, dict) else None for tag in tags):
        if not isinstance(begin, str) or sum(map(begin.startswith, texts)) != 1:
            raise Unenforceable("Each tag's `begin` must start with exactly one of the structural tag's `triggers`.")
    return texts
