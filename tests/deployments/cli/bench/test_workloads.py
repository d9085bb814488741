import json

import jsonschema
import pytest

from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.workloads import WORKLOADS, read_requests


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


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(BenchError, match="no requests"):
        read_requests(tmp_path / "empty")
