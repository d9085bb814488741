"""Tiny random checkpoints of each family, with one small tokenizer that all of them share."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_ID = 2
TOOL_TOKENS = ("<tool_call>", "</tool_call>")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Every prefix of a piece becomes a token too, so the multi-byte characters leave fragments behind.
_PIECES = (
    *('{"', '":', '",', '"}', '"]', '"},', '":"', '","', ' "', ' {"', ' ["', "},", "],", "}}", "}]", "[]", "{}"),
    *("\n\n", "    ", "):", "()", " =", "...", "10", "00", "12", " 1", " 2"),
    *(" the", " and", " of", " to", " in", " is", " it", " that", " for", " with", " was", " on", " you", " be"),
    *(" world", " cat", " return", " true", " false", " null", "Hello", "The", "name", "age", "user", "system", "def"),
    *("assistant", "ing", "er", "ed", "es", "en", "on", "or", "ou", "re", "le", "ll", "ly", "st", "it", "tion"),
    *("é", "ü", "ñ", "’", "€", "日", "本", "語", "你", "好", "😀", "🎉"),
)
_LOGIT_SPREAD = 2.5
OUTLIERS = 5, 40, 61
FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")


def tiny_tokenizer():
    """Byte-level BPE: the special tokens, the 256 bytes, the merges, then the tool tokens."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    words = [spell(piece)[0][0] for piece in _PIECES]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in TOOL_TOKENS])
    return tokenizer


def write_tokenizer(folder, chat_template=CHATML):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tiny_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[EOS_ID],
        "pad_token": SPECIAL_TOKENS[0],
        "clean_up_tokenization_spaces": False,
    }
    if chat_template is not None:
        tokenizer_config["chat_template"] = chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return tokenizer


def write_tiny_model(folder, family="llama", *, seed=0, dtype="float32", chat_template=CHATML, shards=1, **overrides):
    """Write a checkpoint that transformers can load too. `overrides` are keys of config.json.

    A `vocab_size` above the tokenizer's pads the embedding. `chat_template=None` leaves the template out.
    """
    folder, tokenizer = Path(folder), write_tokenizer(folder, chat_template)
    config = {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "dtype": dtype,
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
        "bos_token_id": None,
        "eos_token_id": EOS_ID,
        "pad_token_id": None,
    }
    if family == "qwen3":
        config["head_dim"] = 32  # as in the real ones, more than hidden_size / num_attention_heads
    config |= overrides
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in _random_tensors(config, seed)}
    _save(tensors, folder, shards)
    return folder


def with_outliers(folder, factor=16):
    """Enlarge a few weights of the layers' norms, as in trained models, so that a few inputs dominate each product."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            tensor /= factor**0.5
            tensor[list(OUTLIERS)] = factor**0.5
    _save(tensors, folder, 1)
    return folder


def _random_tensors(config, seed):
    generator = torch.Generator().manual_seed(seed)
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    family = config["model_type"]
    qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    gate_up = {"gate_proj": intermediate, "up_proj": intermediate}
    if family == "phi3":
        qkv, gate_up = {"qkv_proj": sum(qkv.values())}, {"gate_up_proj": sum(gate_up.values())}
    qkv_bias = config["attention_bias"] or family == "qwen2"

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        yield f"{name}.weight", torch.randn(outputs, inputs, generator=generator) * gain * inputs**-0.5
        if bias:
            yield f"{name}.bias", torch.randn(outputs, generator=generator) * 0.3

    def norm(name, width=hidden):
        yield f"{name}.weight", 1 + 0.2 * torch.randn(width, generator=generator)

    # The embedding comes last, so that padding it leaves the layers as they were.
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from norm(f"{layer}.input_layernorm")
        for name, outputs in qkv.items():
            yield from linear(f"{layer}.self_attn.{name}", outputs, hidden, qkv_bias)
        if family == "qwen3":
            yield from norm(f"{layer}.self_attn.q_norm", head_dim)
            yield from norm(f"{layer}.self_attn.k_norm", head_dim)
        yield from linear(f"{layer}.self_attn.o_proj", hidden, queries, config["attention_bias"])
        yield from norm(f"{layer}.post_attention_layernorm")
        for name, outputs in gate_up.items():
            yield from linear(f"{layer}.mlp.{name}", outputs, hidden, config["mlp_bias"])
        yield from linear(f"{layer}.mlp.down_proj", hidden, intermediate, config["mlp_bias"])
    yield from norm("model.norm")
    for offset, name in enumerate(["model.embed_tokens"] + ["lm_head"] * (not config["tie_word_embeddings"])):
        generator.manual_seed(seed + (offset + 1) * 1_000_003)
        yield from linear(name, config["vocab_size"], hidden, gain=_LOGIT_SPREAD)


def _save(tensors, folder, shards):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
