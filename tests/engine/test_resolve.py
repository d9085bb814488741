import json

import pytest

from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.model.cache import block_bytes, shared_block_bytes
from engine.model.shard import Shard
from engine.protocol import Sampling
from engine.resolve import resolve
from test_support.models import EOS_ID, write_tiny_model
from test_support.quantized import quantize_checkpoint


def plan_of(model, **settings):
    return resolve(Config(model=str(model), **settings))


def refusal(model, **settings):
    with pytest.raises(StartupError) as caught:
        plan_of(model, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def write_generation_config(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def test_a_relative_folder_becomes_absolute_but_keeps_its_name(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    plan = plan_of(folder.name)
    assert (plan.target.source, plan.model_names) == (str(folder), (folder.name,))


def test_a_missing_model_is_named(tmp_path):
    assert "nowhere' is neither a folder nor a hub name" in refusal(tmp_path / "nowhere")
    assert "neither a folder nor a hub name" in refusal("")
    assert f"{tmp_path} has no config.json" in refusal(tmp_path)


@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_broken_config_file_is_named(folder, content):
    (folder / "config.json").write_text(content)
    assert str(folder / "config.json") in refusal(folder)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"quant_method": "quark"}}, "quark"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"architectures": ["MistralForCausalLM"], "sliding_window": 8, "layer_types": ["linear"] * 2}, "layer_types"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": "4"}}, "factor"),
        ({"rope_scaling": {"type": "su", "short_factor": [1] * 8, "long_factor": [1]}}, "long_factor"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": "linear"}, "RoPE scaling"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"dtype": "float64"}, "--dtype"),
        ({"vocab_size": 300}, "embeds only 300"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(folder, keys, named):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    assert named in refusal(folder)


def test_the_context_is_the_models_or_shorter(folder):
    assert plan_of(folder).max_model_len == 512
    assert plan_of(folder, max_model_len=100).max_model_len == 100
    assert "513 is beyond the 512 tokens" in refusal(folder, max_model_len=513)


def test_overrides_replace_keys_whether_stored_or_implied(folder):
    plan = plan_of(folder, hf_overrides={"max_position_embeddings": 900, "head_dim": 8, "torch_dtype": "float16"})
    assert (plan.max_model_len, plan.target.mixers[0].head_dim, plan.target.dtype) == (900, 8, "float16")


def test_an_unknown_override_is_refused_with_the_nearest_key(folder):
    message = refusal(folder, hf_overrides={"rope_thetta": 1.0})
    assert "'rope_thetta'" in message
    assert "'rope_theta'" in message


@pytest.mark.parametrize("stored", [{"rope_theta": 500.0}, {"rope_parameters": {"rope_theta": 500.0}}])
@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_rope_overrides_work_across_spellings(tmp_path, stored, spelling):
    folder = write_tiny_model(tmp_path, **stored)
    scaled = plan_of(folder, hf_overrides={spelling: {"rope_type": "linear", "factor": 2}})
    assert scaled.target.mixers[0].rope.frequencies[4] == pytest.approx(500**-0.5 / 2)
    assert plan_of(folder, hf_overrides={"rope_theta": 100}).target.mixers[0].rope.frequencies[4] == pytest.approx(0.1)


def test_every_source_of_eos_ids_counts_whatever_the_sampling_defaults(tmp_path):
    folder = write_tiny_model(tmp_path, eos_token_id=7)
    write_generation_config(folder, eos_token_id=[0, 7, 10**6])
    assert plan_of(folder).eos_ids == plan_of(folder, generation_config="vllm").eos_ids == (0, EOS_ID, 7)


def test_sampling_defaults_come_from_where_the_flag_points(folder, tmp_path):
    assert plan_of(folder).sampling_defaults == Sampling(temperature=1.0)
    own = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.05}
    write_generation_config(folder, **own)
    write_generation_config(tmp_path, temperature=0, top_k=-1, top_p=None)
    assert plan_of(folder).sampling_defaults == Sampling(**own)
    assert plan_of(folder, generation_config="vllm").sampling_defaults == Sampling(temperature=1.0)
    assert plan_of(folder, generation_config=str(tmp_path)).sampling_defaults == Sampling(temperature=0.0)
    assert "--generation-config" in refusal(folder, generation_config="neutral")


def test_overrides_replace_single_defaults(folder):
    assert plan_of(folder).max_new_tokens is None
    write_generation_config(folder, temperature=0.7, top_k=20, top_p="broken", max_new_tokens=30)
    overrides = {"top_k": None, "top_p": 0.5, "presence_penalty": 1.5}
    plan = plan_of(folder, override_generation_config=overrides)
    assert plan.sampling_defaults == Sampling(temperature=0.7, top_p=0.5, presence_penalty=1.5)
    assert plan.max_new_tokens == 30
    assert plan_of(folder, generation_config="vllm").max_new_tokens is None
    assert plan_of(folder, override_generation_config=overrides | {"max_new_tokens": 9}).max_new_tokens == 9
    assert "cannot set max_tokens; it takes" in refusal(folder, override_generation_config={"max_tokens": 9})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("top_p", 0),
        ("temperature", "hot"),
        ("temperature", float("inf")),
        ("repetition_penalty", -1),
        ("max_new_tokens", 0),
        ("max_new_tokens", 1.5),
    ],
)
def test_a_bad_sampling_default_is_named(folder, key, value):
    assert f"--override-generation-config sets {key}" in refusal(folder, override_generation_config={key: value})
    write_generation_config(folder, **{key: value})
    assert f"generation_config.json sets {key}" in refusal(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "eagle3"}, "needs a model"),
        *(({"method": method, "model": "x"}, "uses no draft model") for method in ("ngram", "suffix", "self", "none")),
        ({"method": "ngram", "quantization": "int8"}, "nothing to round"),
        ({"method": "ngram", "max_model_len": 9}, "limits a draft model"),
        ({"method": "self", "prompt_lookup_max": 4}, "does no lookup"),
    ],
)
def test_a_speculative_config_may_not_contradict_itself(folder, settings, named):
    assert named in refusal(folder, speculative_config=SpeculativeConfig(**settings))


def test_a_self_draft_needs_no_second_model(folder):
    assert plan_of(folder, speculative_config=SpeculativeConfig(method="self", quantization="int8")).draft.model is None


def test_a_draft_may_differ_in_padding_and_context(folder, tmp_path):
    draft = write_tiny_model(tmp_path / "draft", vocab_size=512, max_position_embeddings=32)
    speculation = SpeculativeConfig(model=str(draft))
    plan = plan_of(folder, speculative_config=speculation, hf_overrides={"max_position_embeddings": 600})
    assert (plan.max_model_len, plan.draft.model.max_positions, plan.draft.model.vocab) == (600, 32, 512)


def test_a_draft_with_another_tokenizer_is_refused(folder, tmp_path):
    draft = write_tiny_model(tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "another tokenizer" in refusal(folder, speculative_config=SpeculativeConfig(model=str(draft)))


def test_the_settings_of_qwen2_5_take_yarn_by_flag(tmp_path):
    keys = {"max_position_embeddings": 32768, "sliding_window": 131072, "use_sliding_window": False}
    folder = write_tiny_model(tmp_path, "qwen2", rope_theta=1e6, max_window_layers=70, **keys)
    yarn = {"factor": 4.0, "original_max_position_embeddings": 32768, "rope_type": "yarn"}
    assert "beyond the 32768 tokens" in refusal(folder, max_model_len=131072)
    assert plan_of(folder, max_model_len=131072, rope_scaling=yarn).target.mixers[0].window == 0
    assert "beyond the 131072 tokens" in refusal(folder, max_model_len=131073, rope_scaling=yarn)


def test_the_settings_of_phi3_128k_serve_in_every_spelling(tmp_path):
    keys = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "sliding_window": 262144}
    factors = {"short_factor": [1.1] * 8, "long_factor": [9.0] * 8}
    folder = write_tiny_model(tmp_path, "phi3", rope_scaling={"type": "longrope", **factors}, **keys)
    spec = plan_of(folder, max_model_len=131072).target
    assert (spec.mixers[0].window, spec.mixers[0].rope.frequencies[0]) == (0, 1 / 9)
    for older in "su", "yarn":
        assert plan_of(folder, rope_scaling={"type": older, **factors}).target == spec
    for older in "su", "yarn":
        assert (
            plan_of(write_tiny_model(tmp_path, "phi3", rope_scaling={"type": older, **factors}, **keys)).target == spec
        )


def test_no_part_of_a_scaling_given_by_flag_is_dropped(tmp_path):
    linear = {"rope_type": "linear", "factor": 2}
    folder = write_tiny_model(tmp_path, rope_scaling={**linear, "finetuned": True})
    assert plan_of(folder).max_model_len == 1024
    assert "no key 'finetuned'" in refusal(folder, rope_scaling={**linear, "finetuned": True})
    assert "'default' has no key 'factor'" in refusal(folder, rope_scaling={"factor": 2})
    assert "both set" in refusal(folder, rope_scaling=linear, hf_overrides={"rope_parameters": linear})


def test_the_quantization_flag_must_agree_with_the_target_alone(folder):
    quantized, _ = quantize_checkpoint(folder, "gptq", 4, 32)
    plan = plan_of(quantized, quantization="gptq", speculative_config=SpeculativeConfig(model=str(folder)))
    assert (str(plan.target.quantization), plan.draft.model.quantization) == ("gptq int4", None)
    assert "--quantization is awq" in refusal(quantized, quantization="awq")
    assert "--quantization is gptq" in refusal(folder, quantization="gptq")


def test_an_ordinary_model_is_no_eagle_head(folder):
    assert "use draft_model" in refusal(folder, speculative_config=SpeculativeConfig("eagle3", str(folder)))


def test_ranks_that_cannot_work_are_refused(folder):
    assert "4 attention heads, too few for 5 ranks" in refusal(folder, tensor_parallel_size=5)
    two = SpeculativeConfig(model=str(folder), draft_tensor_parallel_size=2)
    assert "must be 1 or --tensor-parallel-size (4)" in refusal(folder, tensor_parallel_size=4, speculative_config=two)
    one = SpeculativeConfig(method="self", draft_tensor_parallel_size=1)
    assert "on every rank" in refusal(folder, tensor_parallel_size=2, speculative_config=one)


@pytest.mark.parametrize(("draft_ranks", "shares"), [(None, [1, 1]), (1, [1.5, 0.5])])
def test_a_block_costs_each_rank_the_kv_of_what_it_runs(folder, draft_ranks, shares):
    speculation = SpeculativeConfig(model=str(folder), draft_tensor_parallel_size=draft_ranks)
    plan = plan_of(folder, tensor_parallel_size=2, speculative_config=speculation)
    assert [shared_block_bytes(plan, shard) / block_bytes(plan.target, 16) for shard in Shard(0, 2).peers] == shares


def test_only_an_unquantized_target_is_rounded_and_the_fingerprint_tells_how(folder):
    plans = [plan_of(folder, quantization=flag) for flag in (None, "int8", "int4")]
    assert [plan.target_bits for plan in plans] == [None, 8, 4]
    assert all(plans[index - 1].model_fingerprint != plan.model_fingerprint for index, plan in enumerate(plans))
    quantized, _ = quantize_checkpoint(folder, "gptq", 4, 32)
    assert "quantized already, as gptq int4; drop the flag" in refusal(quantized, quantization="int4")
    assert "int8 or int4 would round it" in refusal(folder, quantization="fp8")
    assert "use one of int8, int4, awq" in refusal(folder, quantization="int3")
