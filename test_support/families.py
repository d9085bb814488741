"""Tiny random checkpoints that transformers makes, of the families and traits that `models.py` does not write."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from test_support.models import EOS_ID, write_tokenizer

_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": EOS_ID,
    "pad_token_id": None,
}
_MULTIPLIERS = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_HYBRID = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_SHARED_EXPERT = {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 64}
_GEMMA = {"head_dim": 32, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {**_GEMMA, "global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}

# By name: transformers' type of the text model, and its keys.
MODELS = {
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", {**_MULTIPLIERS, "attention_bias": True, "mlp_bias": True}),
    "phi4-mini": ("phi3", {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
    "granite-moe": ("granitemoe", {**_MULTIPLIERS, **_LOCAL_EXPERTS, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {**_LOCAL_EXPERTS, "sliding_window": 9}),
    "qwen3-moe": ("qwen3_moe", {**_EXPERTS, "head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3-next": ("qwen3_next", _SHARED_EXPERT),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", _SHARED_EXPERT),
    "gemma3": ("gemma3_text", {**_GEMMA, "query_pre_attn_scalar": 24}),
    "gemma4": ("gemma4_text", {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-moe": (
        "gemma4_text",
        {**_GEMMA4, "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "gemma4-edge": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": _GEMMA["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "gemma4-unified": ("gemma4_unified_text", {**_GEMMA, "global_head_dim": 64}),
    "gpt-oss": ("gpt_oss", {**_LOCAL_EXPERTS, "head_dim": 16, "sliding_window": 7, "swiglu_limit": 1.0}),
}
HYBRIDS = "qwen3-next", "qwen3.5", "qwen3.5-moe"


def write_family(folder, name, *, seed=0, dtype="float32", **overrides):
    """`overrides` are keys of config.json. Skips the test where transformers is too old to know the family."""
    model_type, keys = MODELS[name]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks {model_type}")
    keys = {"vocab_size": write_tokenizer(folder).get_vocab_size(), **_SMALL, **keys, **overrides}
    if keys.get("hidden_size_per_layer_input"):
        keys["vocab_size_per_layer_input"] = keys["vocab_size"]
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **keys))
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1 and "bias" not in key:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5 * (2.5 if "lm_head" in key or "embed" in key else 1))
        elif key.endswith(("A_log", "dt_bias")):
            tensor.copy_(noise - 1)  # so that states remember a few dozen tokens
        else:  # fresh norms and biases are neutral, and a test would pass without them
            tensor.add_(0.2 * noise)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return Path(folder)


def oracle_logprobs(folder, tokens):
    """transformers' in float32, for every position."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def beside_a_vision_tower(folder, architecture, prefix):
    """Lay a text model out as part of a larger one, whose name for its `model.` is `prefix`."""
    text = json.loads((folder / "config.json").read_text())
    outer = {key: text.pop(key) for key in ("dtype", "eos_token_id", "architectures")}
    config = {**outer, "architectures": [architecture], "text_config": text, "vision_config": {"hidden_size": 8}}
    (folder / "config.json").write_text(json.dumps(config))
    head = "language_model.lm_head." if prefix.startswith("language_model") else "lm_head."
    tensors = {
        re.sub(r"^lm_head\.", head, re.sub(r"^model\.", prefix, name)): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"model.visual.layers.0.norm.weight": torch.ones(8)}, folder / "model.safetensors")
