"""Readers that turn one call's arguments into JSON as they stream. The text has followed the grammar."""

import json
import re
from typing import Protocol

from engine.grammar.schema.layout import GEMMA, LAYOUTS, PARAMETER_END, PYTHON_WORDS, XML, brackets, scalar_pattern
from engine.text.holding import before_partial
from engine.text.tools.types import ParameterTypes

_SCALAR_START = re.compile(r"[\w.+-]*")
_JSON_MARK = re.compile(r'\\.?|["{}]', re.DOTALL)


class ArgumentReader(Protocol):
    done: bool

    def read(self, text: str) -> tuple[str, str]:
        """More of the JSON, and the text that it has not used. That comes again with the next piece."""


def new_reader(layout: str, types: ParameterTypes | None) -> ArgumentReader:
    if types is not None:
        return _XmlReader(types)
    return _GemmaReader() if LAYOUTS[layout] == GEMMA else _JsonReader()


def _inside_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class _JsonReader:
    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = False
        self._escaped = False  # the last piece ended with a backslash

    def read(self, text: str) -> tuple[str, str]:
        start, self._escaped = int(self._escaped), self._escaped and not text
        for mark in _JSON_MARK.finditer(text, start):
            if mark[0] == '"':
                self._in_string = not self._in_string
            elif mark[0] == "\\":
                self._escaped = True
            elif mark[0] in "{}" and not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if self._depth == 0:
                    self.done = True
                    return text[: mark.end()], text[mark.end() :]
        return text, ""


class _GemmaReader:
    _QUOTE = GEMMA.quote or ""
    _TOKEN = re.compile(rf"{re.escape(_QUOTE)}|[{{}}\[\],:]|{GEMMA.bare_key}(?=(?P<after>[:,}}\]]))")

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = False

    def read(self, text: str) -> tuple[str, str]:
        written = ""
        while not self.done:
            if self._in_string:
                inside, closed, rest = text.partition(self._QUOTE)
                if not closed:
                    inside = before_partial(text, [self._QUOTE])
                    return written + _inside_quotes(inside), text[len(inside) :]
                written, text, self._in_string = f'{written}{_inside_quotes(inside)}"', rest, False
            elif token := self._TOKEN.match(text):
                written, text = written + self._as_json(token), text[token.end() :]
            else:
                break
        return written, text

    def _as_json(self, token: re.Match[str]) -> str:
        self._in_string = token[0] == self._QUOTE
        self._depth += {"{": 1, "}": -1}.get(token[0], 0)
        self.done = self._depth == 0
        if token["after"] == ":":
            return json.dumps(token[0], ensure_ascii=False)
        return {self._QUOTE: '"', ",": ", ", ":": ": "}.get(token[0], token[0])


class _XmlReader:
    _KEY = re.compile(rf"\n?(?:{XML.around_key[0]}(?P<name>{XML.bare_key}){XML.around_key[1]}|{XML.closing})")

    def __init__(self, types: ParameterTypes) -> None:
        self.done = False
        self._types = types
        self._before = "{"  # the next key
        self._name: str | None = None  # of the parameter whose value comes now
        self._is_string: bool | None = None  # None until the value's start has told

    def read(self, text: str) -> tuple[str, str]:
        written = ""
        while not self.done:
            if self._name is not None:
                value, ended, rest = text.partition(PARAMETER_END)
                value = value if ended else before_partial(text, [PARAMETER_END])
                if (piece := self._value(self._name, value, bool(ended))) is None:
                    break
                written += piece
                if not ended:
                    return written, text[len(value) :]
                text, self._name, self._is_string = rest, None, None
            elif key := self._KEY.match(text):
                text, self._name, self.done = text[key.end() :], key["name"], key["name"] is None
                if self.done:
                    written += "{}" if self._before == "{" else "}"
                else:
                    written, self._before = f'{written}{self._before}"{_inside_quotes(key["name"])}": ', ", "
            else:
                break
        return written, text

    def _value(self, name: str, text: str, ended: bool) -> str | None:
        """None while the text could still be a string or something else."""
        opening = ""
        if self._is_string is None:
            types = self._types.of(name)
            if not ended and types != ["string"] and _SCALAR_START.fullmatch(text):
                return None
            if ended and re.fullmatch(scalar_pattern(types), text):
                return PYTHON_WORDS.get(text, text)
            self._is_string = not text.startswith(brackets(types))
            opening = '"'
        return opening + _inside_quotes(text) + '"' * ended if self._is_string else text
