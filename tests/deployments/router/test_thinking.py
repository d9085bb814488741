"""Thinking as `reasoning_content`, on exact tokens."""

from dataclasses import replace

import pytest

from deployments.router.dialects.schemas import replies
from engine.config import Config
from engine.grammar.matcher import Matchers
from engine.protocol import Finish, ThinkingBudget
from engine.resolve import resolve
from engine.text.tokenizer import load_tokenizer
from engine.vocabulary import Vocabulary
from test_support.api import HELLO, ScriptedBackend, chunks_of, refusal_of, saying, serve, tokens_of
from test_support.grammars import accepts, allowed_tokens, ready
from test_support.models import tiny_tokenizer, write_tiny_model

# Qwen3's template, in short. `opened` stands for those that open the tag themselves.
TEMPLATE = (
    "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}{{ message.role }}:"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }};{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is false and not stubborn %}{{ '<think>\\n\\n</think>\\n\\n' }}"
    "{% elif opened %}{{ '<think>\\n' }}{% endif %}{% endif %}"
)
OPENED, OFF = {"chat_template_kwargs": {"opened": True}}, {"chat_template_kwargs": {"enable_thinking": False}}
CONTINUED = {"messages": [*HELLO, {"role": "assistant", "content": "<think>So"}], "continue_final_message": True}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def thinker(api_plan):
    with serve(
        replace(api_plan, tokenizer=replace(api_plan.tokenizer, chat_template=TEMPLATE)), ScriptedBackend()
    ) as served:
        yield served


@pytest.mark.parametrize("per_step", [1, 4, 500])
@pytest.mark.parametrize(
    ("fields", "said", "thought", "content"),
    [
        ({}, "<think>\n日本 < 😁\n</think>\n\nHello</think>", "\n日本 < 😁\n", "Hello</think>"),
        ({}, "<thing> <think>", None, "<thing> <think>"),
        ({}, "<think>cut short</thi", "cut short", ""),
        (OPENED, "So</think>\n\nHello", "So", "Hello"),
        (CONTINUED, " it is</think>Hello", " it is", "Hello"),
        (OFF, "<think>So</think>", None, "<think>So</think>"),
        ({"reasoning_effort": "none"}, "<think>So</think>", None, "<think>So</think>"),
    ],
)
def test_thinking_is_split_off_streamed_or_not(thinker, fields, said, thought, content, per_step):
    thinker.backend.play(*saying(said, per_step, Finish("length")))
    reply = thinker.chat(**fields).json()
    replies.ChatCompletion.model_validate(reply)
    assert reply["choices"][0]["message"] == {
        "role": "assistant",
        "reasoning": thought,
        "reasoning_content": thought,
        "content": content,
    }
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks_of(thinker.chat(stream=True, **fields))]
    joined = [
        "".join(delta.get(name, "") for delta in deltas) for name in ("reasoning", "reasoning_content", "content")
    ]
    assert joined == [thought or "", thought or "", content]


def test_a_call_in_the_thinking_is_none_and_the_thinking_can_be_sent_back(thinker):
    thinker.backend.play(*saying(f"<think>Try {CALL}</think>\n\n{CALL}"))
    with thinker.client.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS) as stream:
        (choice,) = stream.get_final_completion().choices
    message = choice.message
    assert (message.reasoning_content, message.content, len(message.tool_calls)) == (f"Try {CALL}", None, 1)
    assert choice.finish_reason == "tool_calls"
    thinker.client.chat.completions.create(model="tiny", messages=[*HELLO, message, *HELLO])
    assert f"assistant:<think>Try {CALL}</think>{CALL};" in thinker.last_prompt()


@pytest.mark.parametrize(
    ("fields", "valid", "invalid"),
    [
        ({"guided_json": {"type": "null"}}, ["<think>a</think>\n\nnull", "null"], ["<think>null"]),
        ({"guided_json": {"type": "null"}, **OPENED}, ["a</think>\n\nnull"], ["null"]),
        ({"guided_json": {"type": "null"}, **OFF}, ["null"], ["<think>a</think>\n\nnull"]),
        ({"guided_regex": ".+"}, ["<think></think>\n\na"], ["<think>a</think>"]),
        ({"tools": TOOLS, "tool_choice": "required"}, [f"<think>a</think>\n\n{CALL}", CALL], ["<think></think>\n\na"]),
        ({"tools": TOOLS}, ["<think><tool_call></think>\n\na", "a"], ["<think></think>\n\n<tool_call>a"]),
    ],
)
def test_the_grammar_applies_after_the_thinking(thinker, api_plan, fields, valid, invalid):
    thinker.backend.reset()
    assert thinker.chat(**fields).status_code == 200
    matchers = Matchers(Vocabulary.from_tokenizer(load_tokenizer(api_plan.config)), api_plan.eos_ids)
    grammar = thinker.backend.requests[0].grammar
    assert [text for text in valid + invalid if accepts(matchers, grammar, text.encode())] == valid


@pytest.mark.parametrize("per_step", [1, 3, 500])
def test_usage_counts_the_thinking_however_the_tokens_come_and_whether_or_not_it_is_shown(thinker, per_step):
    thinker.backend.play(*saying("the cat</think>\n\nHello", per_step))
    reply = thinker.chat(include_reasoning=False, **OPENED).json()
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Hello"}
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(tokens_of("the cat</think>"))


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_thinking_is_read_back_under_either_name(thinker, name):
    thinker.chat([*HELLO, {"role": "assistant", "content": "Hi", name: "So"}, *HELLO])
    assert "<think>So</think>Hi" in thinker.last_prompt()


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, ThinkingBudget(5, "<think>", "</think>")),
        (OPENED, ThinkingBudget(5, "", "</think>")),
        (OFF, None),
        ({"thinking_token_budget": -1}, None),
    ],
)
def test_a_budget_reaches_the_engine_with_the_marks_that_are_still_to_come(thinker, fields, budget):
    assert thinker.chat(**{"thinking_token_budget": 5} | fields).status_code == 200
    assert thinker.backend.requests[-1].thinking_budget == budget


def test_a_fault_in_the_grammar_is_still_blamed_on_its_field(thinker):
    assert refusal_of(thinker.chat(guided_json={"type": "array", "uniqueItems": True}))["param"] == "guided_json"
    assert refusal_of(thinker.chat(reasoning_effort="some"))["param"] == "reasoning_effort"


def test_thinking_that_the_template_opens_regardless_is_closed_in_the_prompt(thinker):
    thinker.chat(reasoning_effort="none", chat_template_kwargs={"opened": True, "stubborn": True})
    assert thinker.last_prompt().endswith("assistant:<think>\n\n</think>\n\n")


def test_thinking_cannot_be_both_on_and_off(thinker):
    response = thinker.chat(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    assert refusal_of(response)["param"] == "reasoning_effort"


def test_completions_and_other_models_leave_the_tags_in_the_text(thinker, api):
    for served in thinker, api:
        served.backend.play(*saying("<think>a</think>b"))
    assert thinker.complete().json()["choices"][0]["text"] == "<think>a</think>b"
    assert api.chat().json()["choices"][0]["message"] == {"role": "assistant", "content": "<think>a</think>b"}


def with_tag_tokens(tmp_path, special):
    tokenizer = tiny_tokenizer()
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(["<think>", "</think>"])
    write_tiny_model(tmp_path, "qwen3", chat_template=TEMPLATE, vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tokenizer, resolve(Config(str(tmp_path)))


def test_no_special_token_reaches_the_text_when_the_tags_are_special(tmp_path):
    tokenizer, plan = with_tag_tokens(tmp_path, special=True)
    tokens = tokenizer.encode("<think>a<|im_start|><think>b</think>\n\nc<|im_start|></think>d <<think>").ids
    with serve(plan, ScriptedBackend()) as api:
        for size in 1, 99:
            steps = [{"tokens": tuple(tokens[at : at + size])} for at in range(0, len(tokens), size)]
            api.backend.play(*steps, {"finish": Finish("length")})
            clean, raw = (api.chat(skip_special_tokens=skip).json()["choices"][0]["message"] for skip in (True, False))
            assert (clean["reasoning"], clean["content"]) == ("ab", "cd <")
            assert raw["content"] == "c<|im_start|></think>d <<think>"


@pytest.mark.parametrize("special", [False, True])
def test_each_tag_may_be_one_token_special_or_not(tmp_path, special):
    tokenizer, plan = with_tag_tokens(tmp_path, special)
    tokens = tuple(tokenizer.encode("<think>Hello</think>\n\nnull").ids)
    with serve(plan, ScriptedBackend()) as api:
        api.backend.play({"tokens": tokens, "finish": Finish("stop")})
        message = api.chat(guided_json={"type": "null"}).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hello", "null")
    matchers = Matchers(Vocabulary.from_tokenizer(plan.tokenizer), plan.eos_ids)
    matcher = ready(matchers.new(api.backend.requests[0].grammar))
    for token in tokens:
        assert token in allowed_tokens(matcher.mask())
        matcher.commit(token)
    assert matcher.exhausted


@pytest.mark.parametrize("thinks", [True, False])
def test_smollm3s_earlier_calls_follow_one_empty_thought(api_plan, thinks):
    template = (
        "{# xml_tools <tool_call> #}{% set blank = '' if enable_thinking else '<think>\\n\\n</think>\\n' %}"
        "{% for message in messages %}{{ blank if message.role == 'assistant' }}{{ message.content }};"
        "{% endfor %}{{ blank }}"
    )
    said = {"role": "assistant", "reasoning": "So", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
    with serve(
        replace(api_plan, tokenizer=replace(api_plan.tokenizer, chat_template=template)), ScriptedBackend()
    ) as api:
        history = [*HELLO, said, {"role": "tool", "tool_call_id": "a", "content": "rain"}]
        api.chat(history, tools=TOOLS, chat_template_kwargs={"enable_thinking": thinks})
        assert f"Hello;<think>\n\n</think>\n{CALL};" in api.last_prompt()
