"""What sets each family of models apart, beyond the keys of its config.json."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Family(NamedTuple):
    model_type: str  # transformers' name, which tells what keys the family reads and their defaults
    qkv_bias: bool = False  # whatever `attention_bias` says
    head_norms: bool = False
    fused: bool = False


FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "LlamaForCausalLM": Family("llama"),
        "MistralForCausalLM": Family("mistral"),
        "Phi3ForCausalLM": Family("phi3", fused=True),
        "Qwen2ForCausalLM": Family("qwen2", qkv_bias=True),
        "Qwen3ForCausalLM": Family("qwen3", head_norms=True),
    }
)
