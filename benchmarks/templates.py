"""Tries every chat template in a folder with tools. No model is loaded: a template is given a byte-level tokenizer."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.config import Config
from engine.errors import RequestError, StartupError
from engine.text.chat_format import ChatFormat, Prepared
from engine.text.conversation import Call, Conversation, Message, Tool
from engine.text.events import Arguments, CallStart
from engine.text.template_file import read_template
from engine.text.tools.formats import GENERIC
from test_support.grammars import Playground

_PROPERTIES = {
    "query": {"type": "string", "description": "What to look for."},
    "limit": {"type": "integer", "description": "The most results."},
    "exact": {"type": "boolean", "description": "Whether case counts."},
    "filter": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}},
}
_TOOL = Tool("search", {"type": "object", "properties": _PROPERTIES, "required": ["query"]}, "Searches.")
_CALL = Call("call_1", "search", {"limit": 3, "query": 'a "fjord"\nmap', "filter": {"tags": ["é"]}, "exact": True})
_QUESTION = Message("user", "Find it.")
_HISTORY = [_QUESTION, Message("assistant", calls=[_CALL]), Message("tool", "Geiranger", call_id=_CALL.id)]
_AGENT = [
    *(Message("system", "Rule one."), Message("system", "Rule two."), Message("user", "Some context."), _QUESTION),
    Message("assistant", thinking="Twice.", calls=[_CALL, _CALL._replace(id="call_2")]),
    *(_HISTORY[2], Message("tool", "Hardanger", call_id="call_2"), Message("user", "Go on.")),
    *(Message("assistant", "Found both."), Message("system", "Rule three."), Message("user", "Thanks.")),
]
_ODD_SCHEMAS: list[dict[str, Any]] = [
    {"properties": {"a": True, "b": None, "c": 7, "d": []}, "required": True},
    {"properties": {"a": {"type": ["string", "null"], "description": 5}, "b": {"type": "array", "items": [{}]}}},
    {"properties": {"a": {"enum": [1, None], "default": 1}, "b": {"$ref": "#/nowhere"}, "c": {"type": "array"}}},
    {"type": "object", "properties": ["a"], "anyOf": 3},
    {"oneOf": [{"properties": {"a": {"oneOf": [{"type": "object"}, False], "default": {}}}}]},
]


class _Trial:
    def __init__(self, template: str, playground: Playground) -> None:
        names = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
        tokenizer: Any = SimpleNamespace(
            chat_template=template, special_tokens_map=names, added_tokens_decoder={}, all_special_ids=[]
        )
        self.chat = ChatFormat(tokenizer, playground.vocabulary, Config("none"))
        self._playground = playground

    def chats(self) -> bool:
        return _QUESTION.content in self.chat.render(Conversation([_QUESTION], [_TOOL]))

    def is_recognised(self) -> bool:
        return self.chat.for_tools.format.name != GENERIC.name

    def renders_history(self) -> bool:
        prompt = self.chat.render(Conversation(_HISTORY, [_TOOL]))
        return all(text in prompt for text in ("Searches.", "fjord", "Geiranger"))

    def renders_agent(self) -> bool:
        prompt = self.chat.render(Conversation(_AGENT, [_TOOL]))
        return all(message.content in prompt for message in _AGENT)

    def renders_odd_schemas(self) -> bool:
        tools = [Tool(f"odd_{index}", schema, strict=False) for index, schema in enumerate(_ODD_SCHEMAS)]
        prompt = self.chat.render(Conversation([_QUESTION], tools))
        return all(tool.name in prompt for tool in tools)

    def writes_calls(self) -> bool:
        return self.chat.for_tools.can.calls

    def parses_call(self) -> bool:
        prepared, text = self._own_call()
        events = prepared.new_parser().feed(text, True)
        arguments = "".join(event.text for event in events if isinstance(event, Arguments))
        return CallStart(0, _CALL.name) in events and json.loads(arguments) == _CALL.arguments

    def accepts_call(self) -> bool:
        prepared, text = self._own_call()
        return bool(self._playground.accepts(prepared.grammar, text.encode()))

    def _own_call(self) -> tuple[Prepared, str]:
        """The reply's rules, and what the template writes between its prompt and the end of the turn."""
        if not self.writes_calls():
            raise RequestError("The template writes no calls.")
        for thinking in (None, True, False):  # some templates write history only as one of these would have it
            asked = Conversation([_QUESTION], [_TOOL], thinking=thinking)
            prepared = self.chat.prepare(asked, None, True)
            called, answered = (
                self.chat.render(replace(asked, messages=[_QUESTION, message], add_generation_prompt=False))
                for message in (_HISTORY[1], Message("assistant", "Done."))
            )
            if called.startswith(prepared.prompt):
                return prepared, called.removeprefix(prepared.prompt).removesuffix(answered.rpartition("Done.")[2])
        before, _, after = answered.rpartition("Done.")
        return prepared, called.removeprefix(before).removesuffix(after)


_CHECKS: dict[str, Callable[[_Trial], bool]] = {
    "have a known format": _Trial.is_recognised,
    "render a tool history": _Trial.renders_history,
    "render an agent's order of messages": _Trial.renders_agent,
    "render malformed schemas": _Trial.renders_odd_schemas,
    "write calls themselves, in a known format": _Trial.writes_calls,
    "have their own call parsed": _Trial.parses_call,
    "have it accepted by the grammar": _Trial.accepts_call,
}


def _passes(check: Callable[[_Trial], bool], trial: _Trial) -> bool:
    try:
        return check(trial)
    except (RequestError, json.JSONDecodeError):
        return False


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It holds the templates as .jinja files.")
    folder = parser.parse_args(words).folder
    if not (paths := sorted(folder.glob("*.jinja"))):
        parser.error(f"{folder} holds no .jinja file.")
    playground, rows = Playground(), []
    print(f"| template | format | {' | '.join(_CHECKS)} |\n" + "| --- " * (len(_CHECKS) + 2) + "|")
    for path in paths:
        try:
            trial = _Trial(read_template(str(path)), playground)
        except StartupError as error:
            print(f"| {path.stem} | {error} |")
            continue
        if not _passes(_Trial.chats, trial):
            print(f"| {path.stem} | It does not render a user's text. |")
            continue
        rows.append([_passes(check, trial) for check in _CHECKS.values()])
        marks = " | ".join("yes" if passed else "no" for passed in rows[-1])
        print(f"| {path.stem} | {trial.chat.for_tools.format.name} | {marks} |")
    print(f"\nOf {len(paths)} templates, {len(rows)} render a user's text. Of those:\n")
    for index, name in enumerate(_CHECKS):
        print(f"- {sum(row[index] for row in rows)} {name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
