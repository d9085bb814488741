"""Every family of models, a line each. A family's file maps its config.json and its tensors' names to layers."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from engine.checkpoint.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    llama,
    mistral,
    phi3,
    qwen,
    qwen_hybrid,
    smollm3,
)
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.spec import DType, ModelSpec


class Family(NamedTuple):
    model_type: str  # transformers' name for the text model, which tells what keys it has and their defaults
    read: Callable[[ModelConfig], ModelSpec]
    dtype: DType = "float32"  # where config.json names none


FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "Gemma3ForCausalLM": Family("gemma3_text", gemma3.read),
        "Gemma3ForConditionalGeneration": Family("gemma3_text", gemma3.read),
        "Gemma4ForCausalLM": Family("gemma4_text", gemma4.read),
        "Gemma4ForConditionalGeneration": Family("gemma4_text", gemma4.read),
        "Gemma4UnifiedForCausalLM": Family("gemma4_unified_text", gemma4.read),
        "Gemma4UnifiedForConditionalGeneration": Family("gemma4_unified_text", gemma4.read),
        "GptOssForCausalLM": Family("gpt_oss", gpt_oss.read, "bfloat16"),
        "GraniteForCausalLM": Family("granite", granite.read),
        "GraniteMoeForCausalLM": Family("granitemoe", granite.read_moe),
        "LlamaForCausalLM": Family("llama", llama.read),
        "MistralForCausalLM": Family("mistral", mistral.read),
        "MixtralForCausalLM": Family("mixtral", mistral.read_moe),
        "Phi3ForCausalLM": Family("phi3", phi3.read),
        "Qwen2ForCausalLM": Family("qwen2", qwen.read_2),
        "Qwen3ForCausalLM": Family("qwen3", qwen.read_3),
        "Qwen3MoeForCausalLM": Family("qwen3_moe", qwen.read_3_moe),
        "Qwen3NextForCausalLM": Family("qwen3_next", qwen_hybrid.read_next),
        "Qwen3_5ForCausalLM": Family("qwen3_5_text", qwen_hybrid.read),
        "Qwen3_5ForConditionalGeneration": Family("qwen3_5_text", qwen_hybrid.read),
        "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", qwen_hybrid.read_moe),
        "Qwen3_5MoeForConditionalGeneration": Family("qwen3_5_moe_text", qwen_hybrid.read_moe),
        "SmolLM3ForCausalLM": Family("smollm3", smollm3.read),
    }
)
