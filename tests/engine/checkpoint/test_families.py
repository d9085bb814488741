"""Each family against transformers, in the layouts and spellings that its checkpoints have."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.checkpoint.config_json import check_embedding
from engine.config import Config
from engine.errors import StartupError
from engine.model.decoder import Span
from engine.resolve import resolve
from test_support.families import MODELS, beside_a_vision_tower, oracle_logprobs, write_family

TOKENS = torch.randint(400, (40,), generator=torch.Generator().manual_seed(0)).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def logprobs(decoder, wanted=40):
    return decoder.forward([Span(TOKENS, 0, range(63, -1, -1), wanted)]).log_softmax(-1)


def edit(folder, *dropped, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in dropped} | keys))


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_agree(tmp_path, kernels, load_decoder, name):
    folder = write_family(tmp_path, name)
    decoder, expected = load_decoder(folder, kernels), oracle_logprobs(folder, TOKENS)
    torch.testing.assert_close(whole := logprobs(decoder), expected, atol=3e-4, rtol=0)
    assert torch.equal(logprobs(decoder, 3), whole[-3:])


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5}),
        ("qwen3-moe", {"norm_topk_prob": True, "decoder_sparse_step": 3, "mlp_only_layers": []}),
        ("qwen3-next", {"norm_topk_prob": False, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
        ("qwen3.5", {"attention_bias": True, "rope_parameters": {**YARN, "rope_theta": 500.0}}),
        ("gemma3", {"final_logit_softcapping": 3.0, "head_dim": 256, "tie_word_embeddings": False}),
        ("gemma4", {"global_head_dim": 512}),
    ],
)
def test_logprobs_agree_under_other_settings(tmp_path, load_decoder, name, keys):
    folder = write_family(tmp_path, name, **keys)
    torch.testing.assert_close(logprobs(load_decoder(folder)), oracle_logprobs(folder, TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "dropped", "published"),
    [
        ("smollm3", ["no_rope_layers", "layer_types"], {}),
        ("mixtral", ["rope_parameters"], {}),
        ("qwen3-moe", ["num_local_experts"], {"num_experts": 6}),
        ("gpt-oss", ["swiglu_alpha", "layer_types"], {"experts_per_token": 2}),
        ("qwen3-next", ["layer_types", "rope_parameters"], {"full_attention_interval": 2, "rope_theta": 50}),
        (
            "gemma3",
            ["layer_types", "rope_parameters", "rms_norm_eps", "tie_word_embeddings"],
            {
                "sliding_window_pattern": 2,
                "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
        ("gemma4", ["per_layer_config"], {"global_head_dim": 64, "num_global_key_value_heads": 1}),
    ],
)
def test_the_published_spelling_of_a_config_means_what_it_does_to_transformers(
    tmp_path, load_decoder, name, dropped, published
):
    edit(folder := write_family(tmp_path, name), *dropped, **published)
    decoder = load_decoder(folder)
    torch.testing.assert_close(logprobs(decoder), oracle_logprobs(folder, TOKENS), atol=3e-4, rtol=0)
    assert decoder.spec.max_positions == (4096 * 32 if name == "gpt-oss" else 512)


@pytest.mark.parametrize(
    ("name", "architecture", "prefix"),
    [
        ("gemma3", "Gemma3ForConditionalGeneration", "language_model.model."),
        ("gemma4-edge", "Gemma4ForConditionalGeneration", "model.language_model."),
        ("qwen3.5-moe", "Qwen3_5MoeForConditionalGeneration", "model.language_model."),
    ],
)
def test_a_checkpoint_with_a_vision_tower_serves_its_text_model(tmp_path, load_decoder, name, architecture, prefix):
    folder = write_family(tmp_path, name, tie_word_embeddings=False)
    expected = logprobs(load_decoder(folder))
    beside_a_vision_tower(folder, architecture, prefix)
    assert torch.equal(logprobs(load_decoder(folder)), expected)


def test_overrides_reach_the_text_model_as_vllms_recipes_give_them(tmp_path):
    folder = write_family(tmp_path, "qwen3.5")
    beside_a_vision_tower(folder, "Qwen3_5ForConditionalGeneration", "model.language_model.")
    rope = {**YARN, "original_max_position_embeddings": 512, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    for overrides in {"text_config": {"rope_parameters": rope}}, {"rope_parameters": rope}:
        assert resolve(Config(str(folder), hf_overrides=overrides)).max_model_len == 2048


def test_gpt_oss_is_bfloat16_though_its_config_names_no_dtype(tmp_path):
    edit(folder := write_family(tmp_path, "gpt-oss", dtype="bfloat16"), "dtype")
    assert resolve(Config(str(folder))).target.dtype == "bfloat16"


def test_small_gemma3_reads_the_image_token_that_it_does_not_embed_as_padding(tmp_path, load_decoder):
    image = 262_144
    decoder = load_decoder(folder := write_family(tmp_path, "gemma3", vocab_size=image, hidden_size=16))
    check_embedding(decoder.spec, {"<image_soft_token>": image})
    logits = decoder.forward([Span([7, image, 9], 0, [0], 3)])
    assert torch.equal(logits[:, image], logits[:, 0])
    torch.testing.assert_close(logits[:, :image].log_softmax(-1), oracle_logprobs(folder, [7, 0, 9]), atol=3e-4, rtol=0)


def test_transformers_is_not_made_to_warn_of_layer_types_that_it_was_never_given(tmp_path, caplog, monkeypatch):
    folder = write_family(tmp_path, "gemma4")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    resolve(Config(str(folder)))
    assert "Last layer" not in caplog.text


def test_experts_may_be_stored_as_one_tensor_or_as_modules(tmp_path, load_decoder):
    folder = write_family(tmp_path, "qwen3-moe")
    expected = logprobs(load_decoder(folder))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for module in "model.layers.0.mlp.experts", "model.layers.2.mlp.experts":
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{expert}.{part}_proj.weight") for expert in range(6)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": torch.cat([gate, up], dim=1), f"{module}.down_proj": down}
    save_file(tensors, folder / "model.safetensors")
    assert torch.equal(logprobs(load_decoder(folder)), expected)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mixtral", {"num_experts_per_tok": 6}),
        ("granite", {"residual_multiplier": "0.2"}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("phi4-mini", {"rope_parameters": {"partial_rotary_factor": 0.2}}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"head_dim": 1024}),
        ("gemma4", {"num_kv_shared_layers": 1}),
        ("qwen3.5", {"linear_num_value_heads": 3}),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 3}),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_its_key(tmp_path, name, keys):
    edit(folder := write_family(tmp_path, name), **keys)
    with pytest.raises(StartupError, match=next(iter(keys.get("rope_parameters", keys)))):
        resolve(Config(str(folder)))


@pytest.mark.parametrize("name", MODELS)
def test_dummy_weights_and_rounded_copies_run(tmp_path, load_decoder, name):
    folder = write_family(tmp_path, name)
    assert logprobs(load_decoder(folder, load_format="dummy")).isfinite().all()
    whole, rounded = load_decoder(folder), load_decoder(folder, bits=8)
    assert whole.weights.quantized(whole.kernels, 8).nbytes == rounded.weights.nbytes < whole.weights.nbytes * 0.6
    assert (logprobs(rounded) - logprobs(whole)).abs().median() < 0.25
