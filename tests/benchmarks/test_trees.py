import json
import re

import pytest

from benchmarks import trees
from benchmarks.runner import Tally
from engine.protocol import Output
from test_support.models import write_tiny_model


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    lines = [
        json.dumps({"category": kind, "turns": [f"Tell of {kind} number {n}."]}) for kind in "ab" for n in range(3)
    ]
    (folder / "question.jsonl").write_text("\n".join(lines))
    model = str(write_tiny_model(folder / "model"))
    return [str(folder / "question.jsonl"), "--model", model, "--num-prompts", "2", "--max-tokens", "12"]


def test_other_traffic_holds_no_question_of_the_sample(words):
    arguments = trees.parse_arguments([*words, "size"])
    sample, others = ({str(each.body) for each in episodes} for episodes in (arguments.sample, arguments.others))
    assert (len(sample), len(others), len(sample | others)) == (2, 4, 6)


def test_a_tree_keeps_to_its_size(words, capsys):
    assert trees.main([*words, "size", "--rows", "3", "8", "--warm", "5"]) == 0
    table = re.findall(r"^\| (\d+) \| ([\d.]+) \| ([\d.]+) \|$", capsys.readouterr().out, re.MULTILINE)
    assert [most for most, *_ in table] == ["3", "8"]
    assert all(1 < float(tokens) <= float(rows) <= int(most) for most, tokens, rows in table)


def test_plain_decoding_gives_one_token_a_step(words, capsys):
    assert trees.main([*words, "speed"]) == 0
    assert re.search(r"^\| none \| [\d.]+ \| 1.00× \| 1.00 \| 1.0 \|$", capsys.readouterr().out, re.MULTILINE)


def test_the_prompt_and_the_first_token_are_not_decoding():
    tally = Tally({"a": []})
    for tokens, seconds in ((), 8), ((1,), 4), ((2, 3), 2), ((4,), 1):
        tally.add([Output("a", 0, 0, tokens)], seconds)
    assert (tally.seconds, tally.decoding_seconds, tally.steps, tally.decoded) == (15, 3, 2, 3)
