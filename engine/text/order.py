"""Puts messages into an order that the template takes.

A message is only ever joined to the one before it, so a longer conversation starts as the shorter one did.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine.text.abilities import Abilities
from engine.text.conversation import Message

_BRIDGE = Message("assistant", "OK.")  # between a result and the user, where turns must alternate and none be empty


def with_results_in_place(messages: Sequence[Message], one_call: bool) -> list[Message]:
    """Each result follows its call, and has its name. With `one_call`, each call gets a turn of its own."""
    groups: list[list[Message]] = []
    callers: dict[str, tuple[list[Message], str]] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in callers:
            group, name = callers[message.call_id]
            group.append(replace(message, name=message.name or name))
        elif message.role == "tool" and groups and groups[-1][0].calls:
            groups[-1].append(message)
        else:
            groups.append([message])
            if message.calls:  # clients use an id again, so only the latest calls count
                callers = {call.id: (groups[-1], call.name) for call in message.calls}
    return [message for group in groups for message in (_one_by_one(*group) if one_call else group)]


def _one_by_one(first: Message, *results: Message) -> Iterator[Message]:
    waiting = dict(enumerate(results))
    places: dict[str | None, list[int]] = {}  # the earliest last
    for place in reversed(waiting):
        places.setdefault(results[place].call_id, []).append(place)
    for index, call in enumerate(first.calls):
        yield Message("assistant", calls=[call]) if index else replace(first, calls=[call])
        if places.get(call.id):
            yield waiting.pop(places[call.id].pop())
    yield from waiting.values() if first.calls else [first]


def in_accepted_order(messages: Sequence[Message], can: Abilities) -> list[Message]:
    turns: list[list[Message]] = []
    at_start = True  # there has been nothing but system messages
    for message in messages:
        before = turns[-1][0].role if turns else None
        joins = False
        if message.role == "system" and at_start and can.system:
            joins = bool(turns) and not can.systems
        elif message.role == "system" and not (turns and can.late_system):
            # A user's turn after a result would make many templates drop the thinking before it.
            message = replace(message, role="user")
            joins = before in ("user", "tool")
        elif message.role == before and before in ("user", "assistant"):
            joins = not can.repeats
        elif message.role == "user" and before == "tool" and not can.user_after_result:
            turns.append([_BRIDGE])
        elif message.role == "assistant" and before in (None, "system") and not can.assistant_first:
            turns.append([Message("user")])
        at_start &= message.role == "system"
        if not joins:
            turns.append([])
        turns[-1].append(message)
    return [_joined(turn) if len(turn) > 1 else turn[0] for turn in turns]


def _joined(turn: Sequence[Message]) -> Message:
    return replace(
        turn[0],
        content="\n\n".join(each.content for each in turn if each.content),
        thinking="\n\n".join(each.thinking for each in turn if each.thinking) or None,
        calls=[call for each in turn for call in each.calls],
    )
