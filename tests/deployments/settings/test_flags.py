import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from deployments.settings.api_keys import is_allowed
from deployments.settings.command_line import parse
from deployments.settings.flags import Launch, spell
from deployments.settings.manual import manual
from deployments.settings.reading import read_flags, read_keys
from deployments.settings.verdicts import COMMON
from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError

ROOT = Path(__file__).parents[3]


def read(line):
    return read_flags(parse(shlex.split(line)))


def config_of(line):
    return read(line)[0]


def test_a_model_alone_gives_the_defaults():
    assert read("m") == (Config(model="m"), Launch(host="127.0.0.1", port=8000))


@pytest.mark.parametrize(
    "line",
    [
        "a_b --max-num-seqs 7 --no-enable-prefix-caching",
        "--model a_b --max-num-seqs=7 --no_enable_prefix_caching",
        "--max_num_seqs 7 --no-enable-prefix-caching a_b",
        "--model=a_b --max_num_seqs=7 --no-enable-prefix-caching -tp 1 -dp=1",
    ],
)
def test_all_spellings_mean_the_same(line):
    assert config_of(line) == Config(model="a_b", max_num_seqs=7, enable_prefix_caching=False)


def test_flags_keys_and_yaml_give_one_configuration():
    expected = Config(
        model="m",
        revision="123",
        served_model_name=("x",),
        enable_prefix_caching=False,
        step_timeout=7.5,
        hf_overrides={"rope_theta": 5},
        speculative_config=SpeculativeConfig(method="ngram", adaptive=False),
    )
    strings = {
        "model": "m",
        "revision": "123",
        "served_model_name": "x",
        "step_timeout": "7.5",
        "hf_overrides": '{"rope_theta": 5}',
        "speculative_config": '{"method": "ngram", "adaptive": false, "model": null}',
    }
    line = shlex.join(f"{spell(key)}={value}" for key, value in strings.items())
    assert config_of(f"{line} --no-enable-prefix-caching") == expected
    strings["enable_prefix_caching"] = "false"
    assert read_keys(strings) == expected
    assert read_keys({key: yaml.safe_load(value) for key, value in strings.items()}) == expected


@pytest.mark.parametrize(
    "line",
    [
        """m -sc '{"method": "ngram", "num_speculative_tokens": 3}'""",
        """m -sc '{"method": "ngram"}' -sc.num_speculative_tokens=3""",
        "--speculative-config.method ngram --speculative_config.num_speculative_tokens 3 m",
        "m --spec-method ngram --spec-tokens 3",
    ],
)
def test_all_spellings_of_speculation_mean_the_same(line):
    assert config_of(line) == Config("m", speculative_config=SpeculativeConfig("ngram", num_speculative_tokens=3))


def test_dotted_keys_build_json():
    members = "a.b=1.5", "a.c=yarn", "d=False", 'e={"f":null}', "g+=x,y", "g+=z", "h=-1"
    config, _ = read_flags(parse(["m", *(f"--hf-overrides.{member}" for member in members)]))
    assert config.hf_overrides == {"a": {"b": 1.5, "c": "yarn"}, "d": False, "e": {"f": None}, "g": [*"xyz"], "h": -1}
    assert config_of("m -sc.model 1.10").speculative_config.model == "1.10"
    keys = {"model": "m", "default_chat_template_kwargs.enable_thinking": "false"}
    assert read_keys(keys).default_chat_template_kwargs == {"enable_thinking": False}


def test_every_spelling_on_the_command_line_wins_over_the_file(tmp_path):
    lines = ["no-enable-prefix-caching: true", "disable-log-requests: true", "max-model-len: 64"]
    lines += ["speculative-config: {method: none, adaptive: false}", "speculative-config.prompt_lookup_max: 5"]
    (tmp_path / "flags.yaml").write_text("\n".join(lines))
    line = f"m --config {shlex.quote(str(tmp_path / 'flags.yaml'))}"
    speculation = SpeculativeConfig("none", adaptive=False, prompt_lookup_max=5)
    off = {"enable_prefix_caching": False, "disable_log_requests": True}
    assert config_of(line) == Config("m", max_model_len=64, speculative_config=speculation, **off)
    assert config_of(f"{line} --enable-prefix-caching --enable-log-requests --max-model-len auto -sc.method ngram") == (
        Config("m", speculative_config=SpeculativeConfig("ngram", adaptive=False, prompt_lookup_max=5))
    )


@pytest.mark.parametrize("length", ["auto", "AUTO", "-1"])
def test_an_automatic_length_is_the_default(length):
    assert config_of(f"m --max-model-len {length}") == Config("m")
    assert read_keys({"model": "m", "max_model_len": yaml.safe_load(length)}) == Config("m")


def test_origins_are_a_json_list_or_one_word():
    origins = ("http://[::1]:3000", "chrome-extension://abc")
    assert config_of(f"--allowed-origins '{json.dumps(origins)}' m").allowed_origins == origins
    assert config_of("m --allowed-origins *").allowed_origins == ("*",)
    assert config_of("m --allowed-origins []") == Config("m")


def test_a_model_may_have_several_names():
    assert config_of("m --served-model-name a b --seed -3") == Config("m", served_model_name=("a", "b"), seed=-3)


@pytest.mark.parametrize(
    ("text", "size"),
    [("4G", 4 << 30), ("4g", 4 * 10**9), ("4GiB", 4 << 30), ("4GB", 4 * 10**9), ("25.6k", 25_600), ("300", 300)],
)
def test_sizes_take_suffixes(text, size):
    assert config_of(f"m --kv-cache-memory-bytes {text}").kv_cache_memory_bytes == size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_yields_to_the_command_line(tmp_path, encoding):
    lines = ["model: modèle", "port: 9", "max-num-seqs: 3", "block_size: 4", "speculative-model: [ngram]"]
    path = tmp_path / "flags.yaml"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    config, launch = read(f"--config {shlex.quote(str(path))} --block-size 8")
    assert config == Config("modèle", max_num_seqs=3, block_size=8, speculative_config=SpeculativeConfig("ngram"))
    assert launch.port == 9


def test_the_older_speculation_flags_fold_into_the_newer_one():
    older = config_of(
        "m --speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-min 1 "
        "--ngram-prompt-lookup-max 3 --speculative-disable-by-batch-size 10 --speculative-draft-tensor-parallel-size 1"
    )
    assert older.speculative_config == SpeculativeConfig(
        method="ngram",
        draft_tensor_parallel_size=1,
        num_speculative_tokens=5,
        prompt_lookup_min=1,
        prompt_lookup_max=3,
        disable_by_batch_size=10,
    )
    mixed = config_of("""m --speculative-model d --speculative-config '{"model": "d", "adaptive": false}'""")
    assert mixed.speculative_config == SpeculativeConfig(model="d", adaptive=False)


@pytest.mark.parametrize(("flag", "length"), [("max", 1), ("min", 50)])
def test_a_default_lookup_bound_gives_way_to_the_one_given(flag, length):
    speculation = config_of(f"m --ngram-prompt-lookup-{flag} {length}").speculative_config
    assert speculation.prompt_lookup_min == speculation.prompt_lookup_max == length


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "No model is given"),
        ("a --model b", "Two models"),
        ("a b", "Unexpected argument 'b'"),
        ("m --max-model-length 5", "--max-model-length; the nearest is --max-model-len"),
        ("--max-model 5 m", "--max-model; the nearest is --max-model-len"),
        ("m -x", "Unknown flag -x"),
        ("m -t 1", "Unknown flag -t"),
        ("m --port", "--port: expected one argument"),
        ("m --port 65536", "--port must be at most 65535"),
        ("m --max-num-seqs 0", "--max-num-seqs must be at least 1"),
        ("m --max-num-seqs many", "--max-num-seqs should be a valid integer, not 'many'"),
        ("m --step-timeout nan", "--step-timeout must be at least 1"),
        ("m --dtype int3", "--dtype should be .*'bfloat16'"),
        ("m --host ''", "--host cannot be empty"),
        ("m --metrics-prefix my-app", "--metrics-prefix must be letters"),
        ("m --hf-overrides []", "--hf-overrides must be a JSON object"),
        ("m --speculative-config {method:ngram}", "--speculative-config is not valid JSON"),
        ("""m --speculative-config '{"methods": "ngram"}'""", "key methods; the nearest is method"),
        ("""m --speculative-config '{"method": "medusa"}'""", "method should be .*'eagle3'"),
        ("m --rope-scaling yarn", "--rope-scaling is not valid JSON"),
        ("""m --speculative-config '{"method": "none"}' --speculative-model ngram""", "give only one"),
        ("""m --speculative-config '{"num_speculative_tokens": 3}' --num-speculative-tokens 4""", "give only one"),
        ("m --ngram-prompt-lookup-min 5 --ngram-prompt-lookup-max 4", r"-min \(5\) is above"),
        ("m -tp 0", "--tensor-parallel-size must be at least 1"),
        ("m -dp 3 --max-replicas 2", "--max-replicas cannot be less than --data-parallel-size"),
        ("m --pipeline-parallel-size 2", "--pipeline-parallel-size 2 is not supported, only 1"),
        ("m --speculative-draft-tensor-parallel-size 0", "-parallel-size must be at least 1"),
        ("m --gpu-memory-utilization 90", "--gpu-memory-utilization must be .*1"),
        ("m --gpu-memory-utilization nan", "--gpu-memory-utilization must be"),
        ("m --max-model-len -2", "--max-model-len must be at least 2"),
        ("m --allowed-origins https://a.example/", "--allowed-origins must be .*no path"),
        ("m --allowed-origins a.example", "--allowed-origins must be .*like https:"),
        ("m --allowed-origins http://a,http://b", "--allowed-origins must be"),
        ("m --allowed-origins [*]", "--allowed-origins is not valid JSON"),
        ("m --allowed-methods post", "--allowed-methods must be .*capitals"),
        ("m --root-path llm", "--root-path must be a path"),
        ("m --default-chat-template-kwargs [1]", "--default-chat-template-kwargs must be a JSON object"),
        ("m --enable-log-requests --disable-log-requests", "--disable-log-requests is given twice"),
        ("m --seed.a 1", "--seed is no JSON object"),
        ("m --speculative-confg.method ngram", "the nearest is --speculative-config"),
        ("m -sc.method", "-sc.method: expected one argument"),
        ("m -sc.method --seed=1", "-sc.method: expected one argument"),
        ("""m -sc '{"method": "none"}' -sc.method ngram""", "--speculative-config.method is given twice"),
        ("m --hf-overrides.a 1 --hf-overrides.a.b 2", "--hf-overrides.a.b is given twice"),
        ("m --api-key hünter2", r"^--api-key must be text [^2]*$"),
    ],
)
def test_a_bad_flag_is_refused_by_name(line, complaint):
    with pytest.raises(StartupError, match=complaint):
        read(line)


@pytest.mark.parametrize(
    ("key", "complaint"), [("port", "http_options"), ("host", "http_options"), ("max_num_seq", "is max_num_seqs")]
)
def test_the_builder_refuses_keys_that_it_cannot_honour(key, complaint):
    with pytest.raises(StartupError, match=complaint):
        read_keys({"model": "m", key: "1"})


@pytest.mark.parametrize("flag", [flag for flag in COMMON if flag.accepted is None], ids=lambda flag: flag.name)
def test_an_inert_flag_changes_nothing_and_says_why(flag, log):
    assert config_of(f"m {spell(flag.name)} {'' if flag.type is bool else 1}") == Config(model="m")
    assert log.messages == [f"{spell(flag.name)} changes nothing. {flag.help}"]


def test_the_shipped_serve_config_is_valid():
    (application,) = yaml.safe_load((ROOT / "deployments/serve.yaml").read_text())["applications"]
    assert read_keys(application["args"]).model == application["args"]["model"]


def test_the_manual_is_current():
    assert (ROOT / "docs/flags.md").read_text(encoding="utf-8") == manual(), "run the command at the top of the page"


@pytest.mark.parametrize(
    ("program", "heavy"),
    [
        ("from deployments.cli import main; main(['serve', '--help'])", {"ray", "torch", "pydantic", "numpy"}),
        ("import deployments.app", {"torch", "transformers", "xgrammar"}),
    ],
    ids=["help", "scheduler"],
)
def test_light_processes_import_nothing_heavy(program, heavy):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    result = subprocess.run([sys.executable, "-c", report + program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "deployments" in result.stderr.split()
    assert not heavy & set(result.stderr.split())


@pytest.mark.parametrize("variable", ["FORERUN_API_KEY", "VLLM_API_KEY"])
def test_the_api_key_comes_from_the_flag_or_else_the_environment_and_only_its_digest_is_kept(monkeypatch, variable):
    monkeypatch.setenv(variable, "ambient\n")
    for line, key in ("m", b"ambient"), ("m --api-key typed", b"typed"):
        config, _ = read(line)
        assert [each for each in (b"ambient", b"typed") if is_allowed(b"Bearer " + each, config.api_key)] == [key]
        assert key.decode() not in repr(config)


def test_an_empty_variable_means_no_key_only_where_it_does_to_vllm(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert config_of("m").api_key == ()
    monkeypatch.setenv("FORERUN_API_KEY", "")
    with pytest.raises(StartupError, match=r"FORERUN_API_KEY must be .* not empty"):
        read("m")


@pytest.mark.parametrize("name", ["tool_call_parser", "reasoning_parser"])
def test_an_empty_parser_names_none(name):
    assert not getattr(read_keys({"model": "m", name: ""}), name)
