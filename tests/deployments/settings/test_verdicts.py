"""Every flag of `vllm serve` works, changes nothing or is refused, in each spelling and from each source."""

import functools
import json
import re
from pathlib import Path

import pytest

from deployments.router.dialects.schemas.generation import MAX_TOP_LOGPROBS
from deployments.scaling import DRAIN_SECONDS
from deployments.settings import command_line, flags, verdicts
from deployments.settings.command_line import parse
from deployments.settings.reading import read_flags, read_keys
from engine.config import Config
from engine.errors import StartupError

LINES = [line.split() for line in Path(__file__).with_name("vllm_flags.txt").read_text().splitlines()[1:]]
parser = functools.cache(command_line._parser)


def having(verdict):
    cases = [(names.split(","), value) for given, names, *value in LINES if given == verdict]
    return pytest.mark.parametrize(("names", "value"), cases, ids=[names[0] for names, _ in cases])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command_line, "_parser", parser)


def read(*words):
    return read_flags({"model": "m"} | parse(words))


def in_a_file(text):
    Path("flags.yaml").write_text(text)
    return ["--config", "flags.yaml"]


def ways(names, value):
    """To give the flag on the command line, and in a file."""
    for name in names:
        if not name.startswith("--no-"):
            yield [name, *value]
    if names != ["--config"]:
        yield in_a_file(f"{names[0][2:]}: {json.dumps(value[0]) if value else 'true'}")


def test_the_list_is_whole_and_no_flag_has_two_verdicts():
    assert len({names for _, names, *_ in LINES}) == 316
    assert {verdict for verdict, *_ in LINES} == {"works", "nothing", "refused"}
    assert len(verdicts.ALL) == len(flags.WORKING) + len(verdicts.UNUSED)


@having("works")
def test_a_flag_that_works_changes_the_settings(names, value):
    in_a_file("seed: 1")
    needed = {"--model": "m", "--ssl-certfile": "c"} | ({"--ssl-ca-certs": "a"} if "--ssl-cert-reqs" in names else {})
    beside = [f"{name}={word}" for name, word in needed.items() if name not in names]
    before = read(*beside, *(name for name in names if name.startswith("--no-")))
    (after,) = {repr(read_flags(parse(beside + words))) for words in ways(names, value)}
    assert after != repr(before)


@having("nothing")
def test_a_flag_that_changes_nothing_says_why(names, value, log):
    for words in ways(names, value):
        log.clear()
        assert read(*words) == read()
        (line,) = log.messages
        assert re.fullmatch(rf"{names[0]} changes nothing\. \S.+\.", line)


@having("refused")
def test_a_refused_flag_says_what_is_missing_and_may_be_off(names, value):
    for words in ways(names, value):
        with pytest.raises(StartupError, match=rf"^{names[0]} is not supported\. \S.+\.$"):
            read(*words)
    key = names[0][2:].replace("-", "_")
    with pytest.raises(StartupError, match=f"^{key} is not supported"):
        read_keys({"model": "m", key: value[0] if value else "true"})
    if not value:
        assert read(f"--no-{names[0][2:]}") == read()
        assert read_keys({"model": "m", key: "false"}) == Config("m")


@pytest.mark.parametrize(
    "line",
    [
        "--load-format safetensors",
        "--cpu-offload-gb 0.0",
        "--log-level INFO",
        "-O3",
        "-O=3",
        "-cc.cudagraph_mode=NONE",
        "--limit-mm-per-prompt.image 0",
        "--no-enable-chunked-prefill",
        f"--max-logprobs {MAX_TOP_LOGPROBS}",
        f"--shutdown-timeout {DRAIN_SECONDS}",
    ],
)
def test_a_value_that_asks_for_what_is_done_anyway_is_logged(line, log):
    assert read(*line.split()) == read()
    (message,) = log.messages
    assert "changes nothing" in message


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--mamba-cache-dtype float16", "--mamba-cache-dtype float16 is not supported, only auto.* always float32"),
        ("--tokenizer-mode mistral", "mistral is not supported, only auto or hf"),
        ("--load-format gguf", "--load-format should be 'auto', 'safetensors' or 'dummy'"),
        ("--cpu-offload-gb 10", "10 is not supported, only 0. There is no offloading"),
        ("--no-async-scheduling", "--async-scheduling cannot be turned off"),
        ('--limit-mm-per-prompt {"image":0,"video":1}', "video=1 is not supported, .*no input of images"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace=True is not supported"),
        ("--kv-transfer-config.kv_role kv_both", "--kv-transfer-config is not supported"),
        ("--lora-modules a=b c=d", "no LoRA"),
    ],
)
def test_any_other_value_is_refused(line, complaint):
    with pytest.raises(StartupError, match=complaint):
        read(*line.split())


def test_one_start_names_all_that_is_refused_and_no_secret(log):
    words = in_a_file("swap-space: 4\nenable-lora: true\nmax-num-seq: 1\nhf-token: hunter2")
    words += ["--api-keys", "hunter2", "-x", "--port=0", "--dtype=int3", "-pp", "2", "--trust-remote-code"]
    with pytest.raises(StartupError) as error:
        read(*words)
    head, *lines = str(error.value).splitlines()
    named = ["line 1: unknown setting swap-space", "--enable-lora", "line 3: unknown setting max-num-seq"]
    named += ["--hf-token", "--api-keys", "flag -x", "--port", "--dtype", "--pipeline-parallel-size"]
    assert head == "9 settings are refused:"
    assert [sum(name in line for line in lines) for name in named] == [1] * 9
    assert "hunter2" not in str(error.value)
    assert log.messages == []


def test_the_builder_names_all_that_is_refused():
    with pytest.raises(
        StartupError, match=r"(?s)^3 settings.*colour.*ssl_certfile is Serve's.*pipeline_parallel_size 2"
    ):
        read_keys({"model": "m", "colour": "red", "ssl_certfile": "c", "pipeline_parallel_size": 2})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--prot", "--port"),
        ("--tensor-paralel-size", "--tensor-parallel-size"),
        ("--gpu-memory-utilisation", "--gpu-memory-utilization"),
        ("--no-enable-prefix-cashing", "--no-enable-prefix-caching"),
        ("--Max-Num-Seqs", "--max-num-seqs"),
        ("--task", None),
        ("--swap-space", None),
        ("--enable-reasoning", None),
        ("--enable-prompt-adapter", None),
        ("--disable-prefix-caching", None),
        ("--disable-mm-preprocessor-cache", None),
    ],
)
def test_only_a_likely_typo_gets_a_suggestion(typed, meant):
    for words, cut in ([typed], 0), (in_a_file(f"{typed[2:]}: 1"), 2):
        with pytest.raises(StartupError) as error:
            read(*words)
        assert re.findall(r"the nearest is (.+)\.", str(error.value)) == ([meant[cut:]] if meant else [])
