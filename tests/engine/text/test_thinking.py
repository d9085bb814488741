import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.grammar.spec import from_ebnf, from_json_schema
from engine.text.conversation import Tool
from engine.text.events import Content, Thinking
from engine.text.reply import Reply
from engine.text.reply_grammar import reply_grammar
from engine.text.reply_parser import Parser
from engine.text.thinking import THINK, Stage
from engine.text.tools.formats import HERMES
from test_support.engine import Answer, Scripted

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CALL = '<tool_call>\n{"name": "f", "arguments": {"ok": true}}\n</tool_call>'
PARTS = ("<think>", "</think>", "<", "</", "think", ">", "\n", "\n\n", "a")


def after_thinking(stage, **fields):
    return reply_grammar(Reply(HERMES, thinking=THINK, stage=stage, **fields))


class ThinkingParser(Parser):
    def __init__(self, stage):
        super().__init__(Reply(HERMES, thinking=THINK, stage=stage))

    def feed(self, text, last):
        events = super().feed(text, last)
        return tuple("".join(each.text for each in events if isinstance(each, kind)) for kind in (Thinking, Content))


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(Stage), st.lists(st.sampled_from(PARTS), max_size=9).map("".join), st.integers(1, 9))
def test_the_split_does_not_depend_on_the_pieces(stage, text, size):
    start = {Stage.BEFORE: "<think>", Stage.THINKING: "", Stage.ANSWERING: "(?!)"}[stage]
    whole = re.fullmatch(start + r"(.*?)(?:</think>\n{0,2}(.*))?", text, re.DOTALL)
    parser = ThinkingParser(stage)
    pieces = [parser.feed(text[at : at + size], False) for at in range(0, len(text), size)] + [parser.feed("", True)]
    assert tuple(map("".join, zip(*pieces, strict=True))) == (whole.groups("") if whole else ("", text))


def test_text_is_released_as_soon_as_it_cannot_be_a_tag():
    parser = ThinkingParser(Stage.BEFORE)
    pieces = [parser.feed(piece, False) for piece in ("<th", "ink>a<", "b</", "think>\n", "c<")]
    assert pieces == [("", ""), ("a", ""), ("<b", ""), ("", ""), ("", "c<")]


@pytest.mark.parametrize(
    ("prompt", "continued", "stage"),
    [
        ("user: <think>\nassistant\n", None, Stage.BEFORE),
        ("assistant\n<think>\n", None, Stage.THINKING),
        ("assistant\n<think>\n\n</think>\n\n", None, Stage.ANSWERING),
        ("assistant\n<think>So", "<think>So", Stage.THINKING),
        ("assistant\n<think>So</think>It", "<think>So</think>It", Stage.ANSWERING),
        ("assistant\nIt", "It", Stage.ANSWERING),
    ],
)
def test_the_prompt_tells_where_the_reply_starts(prompt, continued, stage):
    assert THINK.first_stage(prompt, continued) is stage


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"answer": from_json_schema(FLAG, "schema")}, '{"ok": true}'),
        ({"tools": [Tool("f", FLAG)], "choice": "required"}, CALL),
    ],
)
def test_thinking_is_free_and_the_answer_is_not(playground, fields, text):
    def accepted(stage, *texts):
        return [playground.accepts(after_thinking(stage, **fields), each.encode()) for each in texts]

    thought = f"é {text} </think <tool_call> x\n</think>\n\n"
    wrong = text.replace("true", "1")
    assert accepted(Stage.BEFORE, f"<think>{thought}{text}", text) == [True, True]
    assert not any(accepted(Stage.BEFORE, f"<think>{thought}{wrong}", f"<think>{thought}", f"<think>{text}"))
    assert accepted(Stage.THINKING, thought + text, thought + thought + text, text) == [True, False, False]
    assert accepted(Stage.ANSWERING, text, thought + text) == [True, False]


def test_a_grammar_that_could_look_like_thinking_must_follow_some(playground):
    spec = after_thinking(Stage.BEFORE, answer=from_ebnf("start: /.+/", "grammar"))
    texts = b"<think></think>\n\na", b"<think>a", b"<think>a</think>"
    assert [playground.accepts(spec, text) for text in texts] == [True, False, False]


def closing_soon(rig, **options):
    """The bias spells the closing tag: penalties make each of its characters come once, in order."""
    bias = tuple((rig.vocabulary.encode(letter)[0], 100.0 - 8 * at) for at, letter in enumerate("e}</think>"))
    spec = after_thinking(Stage.THINKING, answer=from_json_schema(FLAG, "schema"))
    return rig.request(spec=spec, logit_bias=bias, presence_penalty=200.0, max_tokens=60, **options)


def test_a_draft_crosses_the_end_of_the_thinking(rig):
    request = closing_soon(rig)
    answer = rig.same_with_drafts(request)
    thought, document = ThinkingParser(Stage.THINKING).feed(rig.text(answer), True)
    assert (thought, set(json.loads(document)), answer.finish.reason) == ("e}", {"ok"}, "stop")

    free = (*answer.tokens[:10], *rig.vocabulary.encode("Hello world"))
    assert Answer.of(rig.engine([Scripted({"r": free})], ceiling=300).run([request])["r"]) == answer


@pytest.mark.parametrize("stop", ["e", "}", "</think>", "\n", "{"])
def test_no_stop_ends_the_thinking_or_cuts_the_document(rig, stop):
    expected = rig.text(rig.plain(closing_soon(rig)))
    for options in {"strings": (stop,)}, {"token_ids": tuple(rig.vocabulary.encode(stop))}:
        assert rig.text(rig.plain(closing_soon(rig, **options))) == expected
