"""Small stand-ins for the deployments' models."""

import json
import random
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from test_support.models import EOS_ID, tiny_tokenizer, write_tiny_model
from test_support.quantized import quantize_checkpoint

_QWEN_POSITIONS = 32_768


def write_qwen(folder: Path) -> Path:
    return write_tiny_model(folder, "qwen2", dtype="bfloat16", max_position_embeddings=_QWEN_POSITIONS)


def write_gptq_qwen(folder: Path, layers: int, vocab: int) -> Path:
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": layers, "vocab_size": vocab}
    plain = write_tiny_model(folder, "qwen2", dtype="float16", max_position_embeddings=_QWEN_POSITIONS, **shape)
    return quantize_checkpoint(plain, "gptq", 4, 128, symmetric=True)[0]


def write_phi(folder: Path) -> Path:
    head_dim = 96
    scaling = {
        "type": "longrope",
        "short_factor": [1 + pair / 48 for pair in range(head_dim // 2)],
        "long_factor": [1.0 + pair for pair in range(head_dim // 2)],
    }
    return write_tiny_model(
        folder,
        "phi3",
        dtype="bfloat16",
        hidden_size=2 * head_dim,
        num_attention_heads=2,
        max_position_embeddings=131_072,
        original_max_position_embeddings=4096,
        sliding_window=262_144,
        rope_scaling=scaling,
    )


def write_copier(folder: Path, words: int) -> tuple[Path, list[int]]:
    """A Qwen2 that goes on with a passage from any word of it, and then stops. Returns it with the passage.

    Its layer does all the usual work but adds nothing, and its head maps each word to the next.
    """
    tokenizer = tiny_tokenizer()
    first = tokenizer.get_vocab_size()
    tokenizer.add_tokens([f"[{index}]" for index in range(words)])
    passage = random.Random(0).sample(range(first, first + words), words)
    shape = {"num_hidden_layers": 1, "vocab_size": first + words, "max_position_embeddings": _QWEN_POSITIONS}
    write_tiny_model(folder, "qwen2", dtype="bfloat16", **shape)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.05}))

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj", "lm_head":
        tensors[f"{name}.weight"].zero_()
    tensors["model.norm.weight"].fill_(1)
    directions = torch.nn.functional.normalize(tensors["model.embed_tokens.weight"])
    for word, successor in pairwise([*passage, EOS_ID]):
        tensors["lm_head.weight"][successor] = directions[word]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder, passage
