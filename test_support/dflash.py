"""Tiny random DFlash heads in the published layouts, and what such a head computes, by transformers' DFlash model."""

import dataclasses
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

from engine.config import SpeculativeConfig
from engine.drafting.planning import plan_draft
from engine.drafting.proposers.dflash.loader import DFlashLoader
from engine.ranks.rank import Rank
from test_support.engine import Rig

BLOCK, MASK = 6, 300
LAYERS = {
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "max_position_embeddings": 16,  # published heads name fewer positions than they are used for
}


def _stock_model(hidden, taps):
    config = MuseGlimmerAssistantConfig(hidden_size=hidden, target_layer_ids=[0] * taps, **LAYERS)
    return MuseGlimmerAssistantModel(config).eval()


def _published(name):
    return name.replace("encoder.fc", "fc").replace("encoder.output_norm_enc", "hidden_norm")


def write_tiny_dflash(folder, target, layout="original", *, taps=(1,), draft_vocab=None, layers=None, **keys):
    """A head for the checkpoint in `target`, which reads the inputs of the layers `taps`.

    `layout` is original or speculators. `layers` are keys for config.json's part on the layers, and `keys` for its top.
    """
    folder, sizes = Path(folder), json.loads((Path(target) / "config.json").read_text())
    hidden, vocab = sizes["hidden_size"], sizes["vocab_size"]
    layers = {**LAYERS, "model_type": "qwen3", "hidden_size": hidden, "vocab_size": vocab, **(layers or {})}
    if layout == "original":
        config = layers | {
            "architectures": ["DFlashDraftModel"],
            "num_target_layers": sizes["num_hidden_layers"],
            "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [tap - 1 for tap in taps]},
        }
    else:
        config = {
            "architectures": ["DFlashDraftModel"],
            "speculators_model_type": "dflash",
            "transformer_layer_config": layers,
            "aux_hidden_state_layer_ids": list(taps),
            "mask_token_id": MASK,
            "draft_vocab_size": draft_vocab or vocab,
        }
    shapes = {_published(name): each.shape for name, each in _stock_model(hidden, len(taps)).state_dict().items()}
    if draft_vocab:
        shapes["lm_head.weight"] = draft_vocab, hidden
    generator, tensors = torch.Generator().manual_seed(5), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = 1 + 0.2 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
    if draft_vocab:
        kept = torch.randperm(vocab, generator=generator)[:draft_vocab].sort().values
        tensors |= {"d2t": kept - torch.arange(draft_vocab), "t2d": torch.isin(torch.arange(vocab), kept)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"block_size": BLOCK} | keys))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class StockDFlash:
    """Recomputes everything for each block, from the hidden states of `target`, a model of transformers.

    `sees` has a function for each layer, which says whether a row sees a position, given both and the block's first.
    """

    def __init__(self, folder, target, taps, sees=(None, None), first_guess=1, scales=(1, 1), cap=0):
        stored = load_file(folder / "model.safetensors")
        self._model = _stock_model(target.config.hidden_size, len(taps))
        self._model.load_state_dict({name: stored[_published(name)] for name in self._model.state_dict()})
        self._model.config.layer_types = ["full_attention", "sliding_attention"]  # so that each has its own mask
        self._head = stored.get("lm_head.weight", target.lm_head.weight)
        self._target, self._taps, self._sees = target, taps, sees
        self._first_guess, self._scales, self._cap = first_guess, scales, cap
        self.target_ids = torch.arange(len(self._head)) + stored.get("d2t", 0)

    @torch.no_grad()
    def logits(self, tokens):
        """[guesses, draft vocab], for the positions after `tokens`."""
        anchor, (embedding_scale, logit_scale) = len(tokens) - 1, self._scales
        layers = self._target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = self._target.get_input_embeddings().weight[[tokens[-1], *[MASK] * (BLOCK - 1)]] * embedding_scale
        positions = torch.arange(anchor + BLOCK)
        masks = [
            sees and sees(positions[anchor:, None], positions, anchor).expand(1, 1, BLOCK, -1) for sees in self._sees
        ]
        masks = dict(zip(self._model.config.layer_types, masks, strict=True))
        states = self._model(block[None], torch.cat([layers[tap] for tap in self._taps], 2), masks).last_hidden_state
        logits = states[0, self._first_guess :] @ self._head.T * logit_scale
        return self._cap * torch.tanh(logits / self._cap) if self._cap else logits


class DFlashRig(Rig):
    """Every drawn engine has a DFlash head and the smallest cache. The oracle's names no proposers, and has none."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.dflash = write_tiny_dflash(folder / "dflash", self.folder)
        config = dataclasses.replace(self.plan.config, speculative_config=SpeculativeConfig(model=str(self.dflash)))
        self._dflash = plan_draft(dataclasses.replace(self.plan, config=config))

    def _draft(self, model, plan):
        if model != "dflash":
            return super()._draft(model, plan)
        return DFlashLoader().load(plan, self._dflash, Rank(self.kernels), self.weights, None)

    def engine(self, proposers=None, model=None, **options):
        if proposers is None:
            return super().engine(model=model, **options)
        blocks = -(-(options["max_model_len"] - 1) // options["block_size"])
        return super().engine(proposers, "dflash", **options | {"blocks": blocks})
