import json

import jsonschema
import pytest

from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.workloads import WORKLOADS, read_conversations, read_requests


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_has_enough_different_prompts(name):
    prompts = [json.dumps(episode.body["messages"]) for episode in WORKLOADS[name]()]
    assert len(set(prompts)) == len(prompts) >= (64 if name == "chat" else 8)


def test_a_prediction_is_the_file_that_the_prompt_shows():
    for plain, predicted in zip(WORKLOADS["edit"](), WORKLOADS["predicted-edit"](), strict=True):
        assert predicted.with_fields({"prediction": None}) == plain
        assert predicted.body["prediction"]["content"] in plain.body["messages"][0]["content"]


def test_the_schemas_are_valid():
    for episode in WORKLOADS["json"]():
        jsonschema.Draft202012Validator.check_schema(episode.body["response_format"]["json_schema"]["schema"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_may_have_a_byte_order_mark_crlf_blank_lines_and_batch_records(tmp_path, encoding):
    path = tmp_path / "requests.jsonl"
    text = '\ufeff{"prompt": "a\u2028b"}\r\n\r\n  \n{"custom_id": "1", "body": {"messages": [], "prompt": null}}'
    path.write_bytes(text.encode(encoding))
    assert [episode.body for episode in read_requests(path)] == [{"prompt": "a\u2028b"}, {"messages": []}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": ', "not JSON"),
        (b'{"prompt": "\xff"}', "not UTF-8"),
        (b"[]", "a request is"),
        (b'{"text": "a"}', "a request is"),
        (b'{"prompt": "a", "messages": []}', "a request is"),
        pytest.param(b"[" * 100_000, "it is nested too deeply", id="deep"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN is not a finite number"),
        (b'{"prompt": "a", "logit_bias": {"5": -Infinity}}', "-Infinity is not a finite number"),
        (b'{"prompt": "a", "top_p": 1e999}', "1e999 is not a finite number"),
        (b'{"prompt": "a", "prompt": "b"}', "the key 'prompt' stands twice"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(b'{"prompt": "a"}\r\n\r\n' + line)
    with pytest.raises(BenchError, match=f"line 3: {cause}"):
        read_requests(path)


def test_the_recorded_calls_meet_their_tools_schemas():
    for episode in WORKLOADS["tools"]():
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in episode.body["tools"]}
        calls = [call["function"] for message in episode.body["messages"] for call in message.get("tool_calls", ())]
        assert len(calls) == len(episode.earlier_turns) >= 3
        for call in calls:
            jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]] | {"additionalProperties": False})


@pytest.mark.parametrize(
    ("roles", "lengths"),
    [
        ("user", [1]),
        ("user assistant", [1]),
        ("system user assistant tool tool assistant user", [2, 5, 7]),
        ("system assistant user user assistant assistant tool assistant assistant", [4, 7]),
        ("user assistant tool developer assistant", [1, 4]),
    ],
)
def test_a_turn_ends_where_the_assistant_begins_to_answer(tmp_path, roles, lengths):
    path = tmp_path / "log.jsonl"
    line = json.dumps({"body": {"messages": [{"role": role, "content": "é"} for role in roles.split()]}})
    path.write_text(f"\n{line}\n", "utf-16", newline="\r\n")
    (episode,) = read_conversations(path)
    assert [*episode.earlier_turns, len(episode.body["messages"])] == lengths


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"}', "a conversation has a list of `messages`"),
        ('{"messages": "[]"}', "a conversation has a list of `messages`"),
        ('{"messages": []}', "the conversation has no message with the role `user`"),
        ('{"messages": [{"role": "human"}]}', "the conversation has no message with the role `user`"),
        ('{"messages": [{"role": "user"}, {"from": "gpt"}]}', "message 2 is not an object with a `role`"),
        ('{"messages": ["hello"]}', "message 1 is not an object"),
    ],
)
def test_a_line_that_is_no_conversation_is_named(tmp_path, line, cause):
    (tmp_path / "log.jsonl").write_text(f"\n{line}")
    with pytest.raises(BenchError, match=f"line 2: {cause}"):
        read_conversations(tmp_path / "log.jsonl")


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(BenchError, match="no requests"):
        read_requests(tmp_path / "empty")
