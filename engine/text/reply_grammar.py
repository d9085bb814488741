"""One grammar for a whole reply: its thinking, its calls and its answer. So a draft can cross from one to the next."""

from collections.abc import Iterable, Sequence

from engine.grammar.spec import GrammarSpec, Structure, from_structure
from engine.text.conversation import Named
from engine.text.reply import REGULAR, Reply
from engine.text.thinking import Stage, ThinkingFormat
from engine.text.tools.formats import ID, ID_PATTERN, named

_CUT = {"type": "cut"}
_BREAKS = ("", "\n", "\n\n")
_ARGUMENTS_KEY = "parameters"  # of the one spelling of a call that is JSON from its start


def reply_grammar(reply: Reply) -> GrammarSpec | None:
    """It is unfinished while the thinking is, so nothing stops there."""
    if not reply.tools and (reply.answer is None or not (reply.may_think or reply.answer_headers)):
        return reply.answer
    param = "tools" if reply.tools or reply.answer is None else reply.answer.param
    return from_structure(_whole(reply), param)


def _whole(reply: Reply) -> Structure:
    thinking = reply.thinking
    if thinking is None:
        return _body(reply)
    if thinking.answer_headers:
        return _sequence(*_parts_before(reply, thinking), _body(reply))
    if reply.stage is Stage.ANSWERING:
        return _body(reply)
    thought = _sequence(_free(thinking.closing), _text(thinking.closing), _gap(reply, thinking))
    if reply.stage is Stage.THINKING:
        return _sequence(thought, _body(reply))
    thought = _sequence(_text(thinking.opening), thought)
    # A reply that skips its thinking must not read as if it had some.
    kind = reply.answer_kind if reply.choice == "auto" else None
    if kind in REGULAR:
        return _or([_sequence(thought, _body(reply)), _body(reply, unlike=[thinking.opening])])
    if kind is None:
        return _sequence(_optional(thought), _body(reply, unlike=[thinking.opening]))
    return _sequence(_optional(thought) if kind == "json_schema" else thought, _body(reply))


def _gap(reply: Reply, thinking: ThinkingFormat) -> Structure:
    """Models differ in their line feeds. These are fixed where the parser could not tell them from an answer's own."""
    if reply.choice != "auto":
        return _texts(_BREAKS[: len(thinking.gap) + 1])
    return _text("" if reply.answer is None and reply.calls.after_text else thinking.gap)


def _parts_before(reply: Reply, thinking: ThinkingFormat) -> list[Structure]:
    """Harmony's thinking, and what it tells the user before a call."""
    headers = [thinking.opening] if reply.may_think else []
    if reply.tools and reply.choice == "auto" and reply.answer is None:
        headers.append(thinking.aside_header)
    rest = _sequence(_free(*thinking.reserved), _text(thinking.closing), _CUT)
    parts = [{"type": "star", "content": _sequence(_texts(headers), rest)}] if headers else []
    return [rest, *parts] if reply.stage is Stage.THINKING else parts


def _body(reply: Reply, unlike: Sequence[str] = ()) -> Structure:
    """What follows the first thinking. Its text does not start with one of `unlike`."""
    if reply.choice != "auto":
        return _calls(reply)
    calls, headers = reply.calls, reply.answer_headers
    starts = [*unlike, *(() if headers else reply.call_starts)]
    if reply.answer is not None:
        answer = reply.answer.as_part()
        if reply.answer_kind in REGULAR:
            answer["unlike"] = starts
        elif reply.answer_kind == "json_schema" and any(start.startswith("{") for start in starts):
            # With this key an answer could read as a call whose arguments nothing has checked.
            answer["within"] = {"allOf": [answer["within"]], "patternProperties": {f"^{_ARGUMENTS_KEY}$": False}}
    elif calls.after_text and not headers:
        text = _free(*calls.triggers, *calls.reserved, *reply.markup) | {"unlike": list(unlike)}
        return _sequence(text, _optional(_calls(reply)))
    else:
        answer = _free(*calls.reserved, *reply.markup) | {"unlike": starts}
    if headers:
        answer = _sequence(_texts(headers), answer)
    return _or([_calls(reply), answer]) if reply.tools else answer


def _calls(reply: Reply) -> Structure:
    calls, thinking = reply.calls, reply.thinking
    options = [
        _sequence(_or(_spelled(head, name) for head in calls.heads), part) for name, part in reply.arguments.items()
    ]
    separators = [_texts(calls.separators)] if calls.separators else []
    endings = [_texts(["", "\n", calls.ending])]  # or a line feed would commit the model to another call
    if thinking and reply.may_think and not thinking.answer_headers:
        opening = _texts(each + thinking.opening for each in _BREAKS)
        thought = _sequence(opening, _free(thinking.closing), _text(thinking.closing), _CUT, _texts(_BREAKS), _CUT)
        separators += [_sequence(_texts(calls.closings), thought, _texts(calls.openings))] if separators else []
        endings.append(thought)
    listed = _sequence(_or(options), _or(map(_spelled, calls.tails)))
    if separators and reply.parallel and not isinstance(reply.choice, Named):
        listed = {"type": "tags_with_separator", "tags": [listed], "separator": _or(separators), "at_least_one": True}
    return _sequence(_texts(calls.openings), listed, _texts(calls.closings), _or(endings))


def _spelled(text: str, name: str = "") -> Structure:
    before, has_id, after = text.partition(ID)
    first = _text(named(before, name))
    return _sequence(first, {"type": "regex", "pattern": ID_PATTERN}, _text(after)) if has_id else first


def _text(value: str) -> Structure:
    return {"value": value}


def _texts(values: Iterable[str]) -> Structure:
    return _or(map(_text, values))


def _free(*excluded: str) -> Structure:
    return {"type": "any_text", "excludes": excluded}


def _optional(content: Structure) -> Structure:
    return {"type": "optional", "content": content}


def _or(elements: Iterable[Structure]) -> Structure:
    return {"type": "or", "elements": list(elements)}


def _sequence(*elements: Structure) -> Structure:
    return {"elements": elements}
