import argparse
import gzip
import json
import re
import socket
import subprocess
import sys
from collections import Counter

import pytest

from deployments.cli.bench import command
from deployments.cli.bench.questions import read_questions, sample_questions
from deployments.cli.bench.workloads import WORKLOADS
from test_support.fake_openai import FakeOpenAI


@pytest.fixture
def server():
    with FakeOpenAI() as fake:
        yield fake


@pytest.fixture
def bench(server, tmp_path):
    def run(*words):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        report = tmp_path / "report.json"
        status = command.run(parser.parse_args(["--url", server.url, "--json", str(report), *map(str, words)]))
        del server.bodies[:1]  # the warm-up
        return status, json.loads(report.read_text())["workloads"] if report.exists() else None

    return run


def test_the_default_workloads_run_and_are_drawn_and_need_no_tools(bench, server, tmp_path, capsys):
    status, workloads = bench("--num-prompts", 1, "--chart", tmp_path / "chart.png")
    assert status == 0
    assert [workload["workload"] for workload in workloads] == [name for name in WORKLOADS if name != "tools"]
    assert not any("tools" in body for body in server.bodies)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "lookup 75% of 4" in capsys.readouterr().out


def test_forerun_runs_both_ways_in_alternating_order_under_fresh_salts(bench, server):
    status, [chat] = bench("--workload", "chat", "--temperature", 0.8)
    assert status == 0
    assert [body.get("num_speculative_tokens") for body in server.bodies] == [None, 0, 0, None] * 2
    assert len({body["cache_salt"] for body in server.bodies}) == 8
    assert [body["seed"] for body in server.bodies] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert {body["temperature"] for body in server.bodies} == {0.8}
    assert chat["gain"]["identical"] == chat["gain"]["compared"] == 4
    assert chat["gain"]["by_proposer"] == {"lookup": {"drafted": 16, "accepted": 12}}


def test_an_answer_that_speculation_changed_fails_the_run(bench, server):
    server.plain_ending = "other"
    status, [chat] = bench("--workload", "chat")
    assert (status, chat["gain"]["identical"]) == (1, 0)


def test_another_server_gets_each_request_once_and_none_of_our_fields(bench, server):
    server.owner = "someone"
    status, [chat] = bench("--workload", "chat")
    assert (status, chat["gain"], len(server.bodies)) == (0, None, 4)
    assert not any({"cache_salt", "num_speculative_tokens"} & body.keys() for body in server.bodies)


def test_an_agents_turns_share_a_salt_and_carry_its_answers(bench, server):
    bench("--workload", "agent", "--num-prompts", 1, "--no-compare")
    assert len({body["cache_salt"] for body in server.bodies}) == 1
    assert [len(body["messages"]) for body in server.bodies] == [2, 4, 6, 8]
    assert server.bodies[1]["messages"][2] == {"role": "assistant", "content": server.answer}


def test_a_conversation_is_replayed_as_recorded_and_each_side_has_a_cache_of_its_own(bench, server, tmp_path, capsys):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": None, "tool_calls": [call, call | {"id": "d"}]},
        {"role": "tool", "tool_call_id": "c", "content": "a cat"},
        {"role": "tool", "tool_call_id": "d", "content": "a dog"},
        {"role": "assistant", "content": "Pets."},
    ]
    tools = [{"type": "function", "function": {"name": "look"}}]
    path = tmp_path / "log.jsonl"
    path.write_text(5 * (json.dumps({"messages": messages, "tools": tools}) + "\n"))
    status, [log] = bench("--replay", path)
    assert [body["messages"] for body in server.bodies] == [messages[:2], messages[:5]] * 10
    assert all(body["tools"] == tools for body in server.bodies)
    assert (status, log["gain"]["identical"]) == (0, 10)
    assert log["served"]["cache_hits"] == log["plain"]["cache_hits"] == 2 / 7
    assert re.search(r"log.jsonl +29% .* 10 of 10", capsys.readouterr().out)

    server.bodies.clear()
    assert bench("--file", path, "--no-compare")[0] == 0
    assert [body["messages"] for body in server.bodies] == [messages] * 5


@pytest.fixture
def questions(tmp_path):
    lines = [{"question_id": n, "category": "qa", "turns": [f"Who is number {n}?"]} for n in range(9)]
    lines.append({"question_id": 9, "category": "writing", "turns": ["Write a line.", "Now shorter."]})
    path = tmp_path / "question.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, lines)).encode()))
    return path


def test_questions_are_sampled_asked_turn_by_turn_and_reported_by_category(bench, server, questions, capsys):
    status, [report] = bench("--file", questions, "--num-prompts", 2, "--seed", 3)
    first, _ = sample_questions(read_questions(questions), 2, seed=3)
    asked = [[message["content"] for message in body["messages"]] for body in server.bodies]
    assert asked == [[*first.turns]] * 2 + [["Write a line."], ["Write a line.", server.answer, "Now shorter."]] * 2
    assert {(body["max_tokens"], body["temperature"]) for body in server.bodies} == {(1024, 0)}
    identical = {each["category"]: each["gain"]["identical"] for each in report["categories"]}
    assert (status, identical) == (0, {"qa": 1, "writing": 2, "mt_bench": 2})
    assert re.search(r"writing +2 .*×", capsys.readouterr().out)


def test_another_server_is_asked_every_question_and_has_speeds_by_category(bench, server, questions):
    server.owner = "someone"
    status, [report] = bench("--file", questions, "--max-tokens", 5)
    assert (status, [body["max_tokens"] for body in server.bodies]) == (0, [5] * 11)
    assert [(each["requests"], each["gain"]) for each in report["categories"]] == [(9, None), (2, None), (2, None)]


def test_a_shared_salt_is_one_for_each_side_of_each_workload_and_repeats_are_warned_of(bench, server, capsys):
    assert bench("--workload", "chat", "summary", "--num-prompts", 9, "--share-salt")[0] == 0
    sides = Counter((body["cache_salt"], body.get("num_speculative_tokens")) for body in server.bodies)
    assert (list(sides.values()), len({salt for salt, _ in sides})) == ([9] * 4, 4)
    assert "summary has only 8 prompts" in capsys.readouterr().err


def test_another_server_shows_its_cache_hits_too(bench, server, capsys):
    server.owner = "someone"
    status, [tools] = bench("--workload", "tools", "--num-prompts", 1)
    assert [len(body["messages"]) for body in server.bodies] == [2, 4, 6, 8, 10]
    assert (status, tools["served"]["cache_hits"]) == (0, 20 / 30)
    assert re.search(r"tools +67%", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("words", "together"), [(["--concurrency", 3], 3), (["--request-rate", 1000, "--no-compare"], 6)]
)
def test_requests_overlap_as_asked(bench, server, words, together):
    server.gather(together, after=1)
    status, _ = bench("--workload", "chat", "--num-prompts", 6, *words)
    assert (status, server.most_at_once) == (0, together)


def test_a_users_file_keeps_its_own_settings_and_its_name_stays_text(bench, server, tmp_path, capsys):
    path = tmp_path / "[bold]$\\x$"
    path.write_text('{"prompt": "\\ud83d", "temperature": 1.5, "seed": 9, "model": "old", "stream": false}')
    status, _ = bench("--file", path, "--no-compare", "--chart", tmp_path / "chart.svg")
    [body] = server.bodies
    assert (status, body["temperature"], body["seed"], body["model"], body["stream"]) == (0, 1.5, 9, "fake", True)
    assert "[bold]" in capsys.readouterr().out


def test_a_refused_request_is_reported_and_the_others_are_timed(bench, tmp_path, capsys):
    path = tmp_path / "mine.jsonl"
    path.write_text('{"prompt": "refuse"}\n{"prompt": "fine"}\n')
    status, [mine] = bench("--file", path)
    assert (status, mine["served"]["requests"], mine["gain"]["compared"]) == (1, 1, 1)
    assert "400: [/no] such thing" in capsys.readouterr().out


def test_the_api_key_is_sent_and_its_absence_explained(bench, server, capsys):
    server.api_key = "sesame"
    assert bench("--workload", "chat")[0] == 2
    assert "401" in capsys.readouterr().err
    assert bench("--workload", "chat", "--api-key", "sesame")[0] == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--url", "localhost:8000"], "not a URL"),
        (["--api-key", "é\n"], "API key"),
        (["--file", "missing.jsonl"], "missing.jsonl cannot be read"),
        (["--seed", 0], "--seed chooses among Spec-Bench's questions"),
        (["--chart", "chart.txt"], "--chart must end in"),
        (["--json", "missing/report.json"], "Cannot write"),
    ],
)
def test_bad_input_is_one_sentence_before_anything_is_timed(bench, server, capsys, words, cause):
    assert bench(*words) == (2, None)
    assert cause in capsys.readouterr().err
    assert server.most_at_once == 0


def test_a_server_that_does_not_listen_is_one_sentence(bench, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert bench("--url", f"http://127.0.0.1:{closed.getsockname()[1]}")[0] == 2
    assert "Cannot reach" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--concurrency", 0], ["--request-rate", "nan"], ["--temperature", -1]])
def test_numbers_out_of_range_are_refused_by_name(bench, capsys, words):
    with pytest.raises(SystemExit):
        bench(*words)
    assert f"{words[0]}: must be at least" in capsys.readouterr().err


def test_the_command_loads_no_heavy_library():
    code = "import sys, deployments.cli.bench.command; print({'ray', 'torch', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
