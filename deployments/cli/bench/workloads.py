"""What to send: the built-in workloads, or a user's file of requests or conversations."""

import json
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any

from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.json_lines import Lines, read_lines

Json = dict[str, Any]

ARTICLES_IN_A_LONG_PROMPT = 4


@dataclass(frozen=True)
class Episode:
    """A request, and the user's messages that follow each answer to it."""

    body: Json
    follow_ups: tuple[str, ...] = ()
    earlier_turns: tuple[int, ...] = ()  # of a recorded conversation: how many of the messages each one sends
    category: str | None = None
    salt: str | None = None  # shared with other episodes; without one, each playing gets its own

    def with_fields(self, fields: Mapping[str, Any]) -> "Episode":
        """Set these fields of the request, and drop those that are None."""
        return replace(self, body={key: value for key, value in {**self.body, **fields}.items() if value is not None})


def read_requests(path: Path) -> list[Episode]:
    """One request body a line, bare or under `body` as in OpenAI's batch files."""
    return parse_requests(read_lines(path))


def parse_requests(lines: Lines) -> list[Episode]:
    return [_request(value, place) for place, value in lines.items()]


def read_conversations(path: Path) -> list[Episode]:
    """Lines as for `read_requests`, but each one's messages are a whole conversation, to be sent turn by turn."""
    return [_replay(_request(value, place).body, place) for place, value in read_lines(path).items()]


def _request(body: Any, place: str) -> Episode:
    if isinstance(body, dict):
        body = body.get("body", body)
    if not isinstance(body, dict) or (body.get("messages") is None) == (body.get("prompt") is None):
        question = isinstance(body, dict) and "turns" in body
        hint = " Questions with `turns` go to --file, in a file of their own." if question else ""
        raise BenchError(f"{place}: a request is a JSON object with either `messages` or `prompt`.{hint}")
    return Episode(body).with_fields({})


def _replay(body: Json, place: str) -> Episode:
    """The model is asked wherever the assistant spoke next, and after a last message that nobody answered."""
    messages = body.get("messages")
    if not isinstance(messages, list):
        raise BenchError(f"{place}: a conversation has a list of `messages`.")
    roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
    if unnamed := [number for number, role in enumerate(roles, 1) if not isinstance(role, str)]:
        raise BenchError(f"{place}: message {unnamed[0]} is not an object with a `role`.")
    if "user" not in roles:
        raise BenchError(f"{place}: the conversation has no message with the role `user`.")
    first = roles.index("user")
    *earlier, last = (
        length
        for length, (role, following) in enumerate(pairwise([*roles[first:], "assistant"]), first + 1)
        if role != "assistant" and following == "assistant"
    )
    return Episode(body | {"messages": messages[:last]}, earlier_turns=tuple(earlier))


def _texts(name: str) -> Json:
    return tomllib.loads(resources.files("deployments.cli.bench").joinpath("texts", f"{name}.toml").read_text("utf-8"))


def _ask(content: str, max_tokens: int, **fields: Any) -> Episode:
    return Episode({"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens, **fields})


def _edit(item: Json) -> Episode:
    listing = f"```{item['language']}\n{item['source']}```"
    return _ask(f"{listing}\n\n{item['change']} Reply with the whole updated file and nothing else.", 768)


def _edits() -> list[Episode]:
    return [_edit(item) for item in _texts("edit")["files"]]


def _predicted_edits() -> list[Episode]:
    return [
        _edit(item).with_fields({"prediction": {"type": "content", "content": item["source"]}})
        for item in _texts("edit")["files"]
    ]


def _extractions() -> list[Episode]:
    return [
        _ask(
            f"{item['text']}\n\nExtract {item['wanted']} from the text above. Reply with JSON only.",
            384,
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "record", "schema": json.loads(item["schema"])},
            },
        )
        for item in _texts("json")["records"]
    ]


def _summaries() -> list[Episode]:
    return [_ask(f"{item['text']}\n\n{item['request']}", 192) for item in _texts("articles")["articles"]]


def _long_prompts() -> list[Episode]:
    articles = _texts("articles")["articles"]
    episodes = []
    for first in range(len(articles)):
        chosen = (articles[first:] + articles[:first])[:ARTICLES_IN_A_LONG_PROMPT]
        episodes.append(_ask("\n\n---\n\n".join([*(item["text"] for item in chosen), chosen[1]["question"]]), 48))
    return episodes


def _chats() -> list[Episode]:
    return [_ask(question, 256) for question in _texts("chat")["questions"]]


def _agent_episodes() -> list[Episode]:
    texts = _texts("agent")
    system = {"role": "system", "content": texts["system"]}
    return [
        Episode(
            {"messages": [system, {"role": "user", "content": item["task"]}], "max_tokens": 128}, tuple(item["results"])
        )
        for item in texts["episodes"]
    ]


def _tool(name: str, item: Json) -> Json:
    properties = {key: {"type": "string", "description": text} for key, text in item["arguments"].items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": item["description"], "parameters": parameters}
    return {"type": "function", "function": function}


def _tool_conversations() -> list[Episode]:
    texts = _texts("tools")
    tools = [_tool(name, item) for name, item in texts["tools"].items()]
    episodes = []
    for item in texts["conversations"]:
        messages: list[Json] = [{"role": "system", "content": texts["system"]}]
        messages.append({"role": "user", "content": item["task"]})
        for number, step in enumerate(item["steps"]):
            call_id = f"call{number:05}"  # Mistral's templates insist on nine letters and digits
            function = {"name": step["tool"], "arguments": json.dumps(step["arguments"])}
            calls = [{"id": call_id, "type": "function", "function": function}]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": call_id, "content": step["result"]})
        episodes.append(_replay({"messages": messages, "tools": tools, "max_tokens": 256}, "tools.toml"))
    return episodes


WARM_UP = _ask("Name the days of the week, and then name them backwards.", 24, temperature=0)

WORKLOADS: Mapping[str, Callable[[], list[Episode]]] = MappingProxyType(
    {
        "edit": _edits,
        "predicted-edit": _predicted_edits,
        "json": _extractions,
        "summary": _summaries,
        "chat": _chats,
        "agent": _agent_episodes,
        "long": _long_prompts,
        "tools": _tool_conversations,
    }
)
DEFAULT_WORKLOADS = tuple(name for name in WORKLOADS if name != "tools")  # many servers refuse tools unless set up
