"""Tiny random EAGLE-3 heads in the published layouts, and what such a head computes, in plain torch."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

TAPS = "eagle_aux_hidden_state_layer_ids"
HEADS, KV_HEADS, HEAD_DIM, INTERMEDIATE, THETA, EPS = 4, 2, 24, 96, 500.0, 1e-5


def write_tiny_head(
    folder, target, layout="original", *, draft_vocab=200, embedding=False, family="llama", layer_keys=None, **keys
):
    """A head for the checkpoint in `target`. `layout` is original or speculators.

    `layer_keys` go into config.json's part on the layer, and `keys` into its top.
    """
    folder, sizes = Path(folder), json.loads((Path(target) / "config.json").read_text())
    layer = {
        "model_type": family,
        "num_hidden_layers": 1,
        "hidden_size": sizes["hidden_size"],
        "vocab_size": sizes["vocab_size"],
        "intermediate_size": INTERMEDIATE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "rope_theta": THETA,
        "rms_norm_eps": EPS,
        "max_position_embeddings": 16,  # published heads name fewer positions than they are used for
        **(layer_keys or {}),
    }
    if layout == "original":
        config = {"architectures": ["LlamaForCausalLMEagle3"], **layer}
    else:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    config |= {"draft_vocab_size": draft_vocab, **keys}
    generator = torch.Generator().manual_seed(5)
    tensors = {}
    for name, shape in _shapes(config, layer, "midlayer" if layout == "original" else "layers.0", embedding).items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = 1 + 0.2 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
    if draft_vocab < layer["vocab_size"]:
        kept = torch.randperm(layer["vocab_size"], generator=generator)[:draft_vocab].sort().values
        tensors["d2t"] = kept - torch.arange(draft_vocab)
        tensors["t2d"] = torch.isin(torch.arange(layer["vocab_size"]), kept)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _shapes(config, layer, name, embedding):
    hidden, taps = layer["hidden_size"], len(config.get(TAPS, "abc"))
    shapes = {
        "fc": (hidden, taps * hidden),
        f"{name}.input_layernorm": (hidden,),
        f"{name}.hidden_norm": (hidden,),
        f"{name}.self_attn.q_proj": (HEADS * HEAD_DIM, 2 * hidden),
        f"{name}.self_attn.k_proj": (KV_HEADS * HEAD_DIM, 2 * hidden),
        f"{name}.self_attn.v_proj": (KV_HEADS * HEAD_DIM, 2 * hidden),
        f"{name}.self_attn.o_proj": (hidden, HEADS * HEAD_DIM),
        f"{name}.post_attention_layernorm": (hidden,),
        f"{name}.mlp.gate_proj": (INTERMEDIATE, hidden),
        f"{name}.mlp.up_proj": (INTERMEDIATE, hidden),
        f"{name}.mlp.down_proj": (hidden, INTERMEDIATE),
        "norm": (hidden,),
        "lm_head": (config["draft_vocab_size"], hidden),
    }
    if embedding:
        shapes["embed_tokens"] = layer["vocab_size"], hidden
    if layer["model_type"] == "qwen3":
        shapes |= {f"{name}.self_attn.{kind}_norm": (HEAD_DIM,) for kind in "qk"}
    if "norm_before_fc" in (*config, *config.get("eagle_config", ())):
        shapes["input_norm"] = (taps * hidden,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": (hidden,) for index in range(taps)}
    return shapes


class PlainHead:
    """Recomputes everything for each guess, from the hidden states of `target`, a model of transformers."""

    def __init__(self, folder, target, taps, window=None, turned=HEAD_DIM):
        self._config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors")
        self._tensors = {name.replace("midlayer.", "").replace("layers.0.", ""): each for name, each in stored.items()}
        self._tensors.setdefault("embed_tokens.weight", target.get_input_embeddings().weight.detach())
        self._tensors.setdefault("lm_head.weight", target.lm_head.weight.detach())
        self._target, self._taps, self._window, self._turned = target, taps, window, turned
        self.target_ids = torch.arange(self._config["draft_vocab_size"]) + stored.get("d2t", 0)

    @torch.no_grad()
    def logits(self, tokens, draft=(), stale=None):
        """[draft vocab], for the token after `draft`. `stale` maps positions to other tokens for the head to read."""
        layers = self._target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        tapped = [layers[tap][0] for tap in self._taps]
        if self._config.get("fc_norm"):
            tapped = [self._norm(f"fc_norm.{index}", each) for index, each in enumerate(tapped)]
        tapped = torch.cat(tapped, 1)
        states = self._linear(
            "fc", self._norm("input_norm", tapped) if "input_norm.weight" in self._tensors else tapped
        )
        following = [(stale or {}).get(at, token) for at, token in enumerate([*tokens, *draft])][1:]
        while len(states) <= len(following):
            output = self._layer(torch.tensor(following[: len(states)]), states)[-1:]
            states = torch.cat([states, self._norm("norm", output) if self._config.get("norm_output") else output])
        return self._linear("lm_head", self._norm("norm", output))[0]

    def _layer(self, tokens, states):
        normed = self._norm("hidden_norm", states)
        joined = torch.cat([self._norm("input_layernorm", self._tensors["embed_tokens.weight"][tokens]), normed], 1)
        ages = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
        seen = (ages >= 0) & (ages < (self._window or len(tokens)))
        attended = functional.scaled_dot_product_attention(
            *(self._heads(kind, joined)[None] for kind in "qkv"), seen, enable_gqa=True
        )
        stream = normed if self._config.get("norm_before_residual") else states
        stream = stream + self._linear("self_attn.o_proj", attended[0].transpose(0, 1).flatten(1))
        x = self._norm("post_attention_layernorm", stream)
        gated = functional.silu(self._linear("mlp.gate_proj", x)) * self._linear("mlp.up_proj", x)
        return stream + self._linear("mlp.down_proj", gated)

    def _heads(self, kind, joined):
        x = self._linear(f"self_attn.{kind}_proj", joined).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
        if f"self_attn.{kind}_norm.weight" in self._tensors:
            x = self._norm(f"self_attn.{kind}_norm", x)
        if kind == "v":
            return x
        width = self._turned
        angles = torch.arange(len(joined))[:, None] * THETA ** (-torch.arange(0, width, 2) / width)
        turned = torch.complex(*x[..., :width].chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., width:]], -1)

    def _linear(self, name, x):
        return x @ self._tensors[f"{name}.weight"].T

    def _norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self._tensors[f"{name}.weight"], EPS)
