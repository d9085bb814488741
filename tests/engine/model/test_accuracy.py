"""The forward pass against transformers in float32."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.model.decoder import Span
from forerun_kernels.select import load_kernels
from test_support.models import FAMILIES, write_tiny_model
from test_support.quantized import quantize_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "no grouping": {"num_key_value_heads": 4},
    "one kv head": {"num_key_value_heads": 1},
    "attention bias": {"attention_bias": True},
    "mlp bias": {"mlp_bias": True},
    "head_dim": {"head_dim": 32},
    "odd widths": {"hidden_size": 72, "num_attention_heads": 6, "intermediate_size": 101, "vocab_size": 501},
    "large eps": {"rms_norm_eps": 0.1},
    "one layer": {"num_hidden_layers": 1},
    "sharded": {"shards": 3},
    "old theta": {"rope_theta": 500.0},
    "old linear": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "old llama3": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "new theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "new linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "new llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {"short_factor": [1 + pair / 8 for pair in range(8)], "long_factor": [1.5 + pair for pair in range(8)]}
SOME_LAYERS = {"use_sliding_window": True, "sliding_window": 7, "num_hidden_layers": 3}
FAMILY_VARIANTS = {
    **{family: (family, {}) for family in FAMILIES[1:]},
    "qwen2 tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 window off": ("qwen2", {"use_sliding_window": False, "sliding_window": 7, "max_window_layers": 0}),
    "qwen2 late windows": ("qwen2", {**SOME_LAYERS, "max_window_layers": 1}),
    "qwen3 first window": ("qwen3", {**SOME_LAYERS, "layer_types": ["sliding_attention", *["full_attention"] * 2]}),
    "qwen3 bias": ("qwen3", {"attention_bias": True}),
    "qwen3 heads of 80": ("qwen3", {"head_dim": 80}),
    "mistral window": ("mistral", {"sliding_window": 17}),
    "mistral heads of 10": ("mistral", {"sliding_window": None, "head_dim": 10}),
    "phi3 heads of 96": ("phi3", {"hidden_size": 192, "num_attention_heads": 2, "sliding_window": 5}),
}
TOKENS = torch.randint(400, (48,), generator=torch.Generator().manual_seed(0)).tolist()


def worst_error(decoder, model, tokens=TOKENS):
    """The largest difference of any token's logprob at any position."""
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)
    logits = decoder.forward([Span(tokens, 0, range(63, -1, -1), len(tokens))])
    return (logits.log_softmax(-1) - expected).abs().max().item()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_agree_for_every_shape_of_llama(tmp_path, kernels, load_decoder, variant):
    folder = write_tiny_model(tmp_path, **VARIANTS[variant])
    assert worst_error(load_decoder(folder, kernels), folder) < 1e-4


@pytest.mark.parametrize(("stored", "flag"), [("bfloat16", "auto"), ("float16", "auto"), ("float32", "half")])
def test_logprobs_agree_to_the_rounding_of_a_narrow_dtype(tmp_path, kernels, load_decoder, stored, flag):
    folder = write_tiny_model(tmp_path, dtype=stored, attention_bias=True, mlp_bias=True)
    decoder = load_decoder(folder, kernels, dtype=flag)
    eps = torch.finfo(getattr(torch, decoder.spec.dtype)).eps
    assert eps / 10 < worst_error(decoder, folder) < 30 * eps


def test_a_narrow_checkpoint_widens_exactly(tmp_path, kernels, load_decoder):
    folder = write_tiny_model(tmp_path, dtype="bfloat16")
    assert worst_error(load_decoder(folder, kernels, dtype="float32"), folder) < 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.5)])
def test_logprobs_agree_on_a_real_model(load_decoder, dtype, tolerance):
    messages = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
    tokens = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(messages, add_generation_prompt=True)
    decoder = load_decoder(SMOLLM, load_kernels("cpu"), dtype=dtype)
    assert worst_error(decoder, SMOLLM, tokens["input_ids"]) < tolerance


@pytest.mark.parametrize("variant", FAMILY_VARIANTS)
def test_logprobs_agree_for_every_family(tmp_path, kernels, load_decoder, variant):
    family, keys = FAMILY_VARIANTS[variant]
    folder = write_tiny_model(tmp_path, family, **keys)
    assert worst_error(load_decoder(folder, kernels), folder) < 1e-4


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        {"type": "yarn", "factor": 4.0},
        {**YARN, "attention_factor": 1.5, "beta_fast": 4, "beta_slow": 0.5},
        {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False},
        {"type": "linear", "factor": 4.0},
    ],
)
def test_a_scaling_agrees_past_the_original_context_from_the_checkpoint_or_a_flag(
    tmp_path, load_decoder, spelling, scaling
):
    scaled = write_tiny_model(tmp_path / "scaled", "qwen2", max_position_embeddings=32, **{spelling: scaling})
    decoder = load_decoder(scaled)
    assert worst_error(decoder, scaled, TOKENS * 2) < 1e-4
    assert decoder.spec.max_positions == 128
    plain = write_tiny_model(tmp_path / "plain", "qwen2", max_position_embeddings=32)
    for flags in {"rope_scaling": scaling}, {"hf_overrides": {spelling: scaling}}:
        assert replace(load_decoder(plain, **flags).spec, source=str(scaled)) == decoder.spec


def test_llama3_scaling_agrees_past_the_original_context(tmp_path, load_decoder):
    folder = write_tiny_model(tmp_path, rope_theta=500.0, rope_scaling={"rope_type": "llama3", **LLAMA3})
    assert worst_error(load_decoder(folder), folder, TOKENS * 2) < 1e-4


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": {"type": "longrope", **LONGROPE}},
        {"rope_parameters": {"rope_type": "longrope", "factor": 3.0, **LONGROPE}},
        {"rope_parameters": {"rope_type": "longrope", "attention_factor": 0.8, **LONGROPE}},
    ],
)
def test_longrope_takes_its_factors_from_max_model_len_alone(tmp_path, load_decoder, keys):
    """transformers chooses by each sequence's length, so it is an oracle only where the two choices are the same."""
    folder = write_tiny_model(tmp_path, "phi3", original_max_position_embeddings=32, sliding_window=1024, **keys)
    short, long = load_decoder(folder, max_model_len=32), load_decoder(folder, max_model_len=48)
    assert worst_error(short, folder, TOKENS[:32]) < 1e-4
    assert worst_error(long, folder) < 1e-4
    assert worst_error(long, folder, TOKENS[:32]) > 0.1


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [
        ("qwen2", "gptq", {"bits": 4}),
        ("phi3", "gptq", {"bits": 8, "act_order": True}),
        ("qwen3", "awq", {"bits": 4, "skip": ("o_proj",)}),
    ],
)
def test_a_quantized_checkpoint_agrees_with_its_dequantized_weights(tmp_path, load_decoder, family, method, options):
    original = write_tiny_model(tmp_path / "model", family)
    quantized, dequantized = quantize_checkpoint(original, method, group_size=32, **options)
    decoder = load_decoder(quantized, bits=4, quantization=method)
    assert worst_error(decoder, dequantized) < 1e-4
    narrow, wide = (each.weights.layers[0].mixer.body.qkv for each in (decoder, load_decoder(original)))
    assert narrow.nbytes < wide.nbytes / 3


@pytest.mark.parametrize(("count", "logits"), [(1, 1), (48, 0), (200, 1), (600, 3)])
def test_taps_are_the_inputs_of_their_layers_for_every_row(tmp_path, kernels, load_decoder, count, logits):
    folder, taps = write_tiny_model(tmp_path, num_hidden_layers=3, max_position_embeddings=600), (2, 0, 1, 2)
    tokens = (TOKENS * 13)[:count]
    with torch.no_grad():
        states = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens]), output_hidden_states=True)
    decoder = load_decoder(folder, kernels, taps=taps)
    decoder.forward([Span(tokens, 0, range(64), logits)])
    expected = torch.cat([states.hidden_states[tap][0] for tap in taps], dim=1)
    torch.testing.assert_close(decoder.tapped, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("count", "logits"), [(1, 1), (48, 0), (200, 1), (600, 3)])
def test_the_last_output_is_tapped_for_every_row_and_changes_no_logit(tmp_path, kernels, load_decoder, count, logits):
    folder, tokens = write_tiny_model(tmp_path, num_hidden_layers=3, max_position_embeddings=600), (TOKENS * 13)[:count]
    model, outputs = AutoModelForCausalLM.from_pretrained(folder), []
    with torch.no_grad(), model.model.norm.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0][0])):
        model(torch.tensor([tokens]))
    tapping, plain = load_decoder(folder, kernels, taps=(3,)), load_decoder(folder, kernels)
    spans = [Span(tokens, 0, range(64), logits)]
    assert torch.equal(tapping.forward(spans), plain.forward(spans))
    torch.testing.assert_close(tapping.tapped, outputs[0], atol=1e-3, rtol=0)
