"""Trains DFlash heads with the `speculators` library, and compares their acceptance there and in forerun."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from speculators.convert.dflash.converter import DFlashConverter
from speculators.losses import resolve_loss_config
from speculators.models.dflash import DFlashDraftModel
from torch import Tensor
from transformers import Qwen3Config

from benchmarks.heads.language import LENGTH, SYMBOLS, train
from benchmarks.heads.proof import DEPTH, Bench, Case, draft_vocabulary, packed, reloaded

_BLOCK, _MASK, _TAPS = DEPTH + 1, 1, [1, 3, 5]
_LOSSES = resolve_loss_config("kl_div", "eager")


def _trained(bench: Bench, window: int | None, whole_vocabulary: bool) -> Any:
    torch.manual_seed(0)
    layers = bench.layers(2, Qwen3Config, window)
    head = DFlashDraftModel.from_training_args(
        layers,
        verifier_name_or_path=str(bench.target),
        target_layer_ids=_TAPS,
        block_size=_BLOCK,
        mask_token_id=_MASK,
        draft_attn_impl="eager",
        **{"draft_vocab_size": layers.vocab_size} if whole_vocabulary else draft_vocabulary(layers.vocab_size),
    )

    def loss() -> Tensor:
        batch = packed(bench.lessons, torch.randint(len(bench.lessons.tokens), (3,)), _TAPS)
        return head(**batch, max_anchors=64, loss_config=_LOSSES)[1]

    train(head, loss, bench.steps, 1e-2)
    return head


@torch.no_grad()
def _hits(bench: Bench, head: Any, text: int) -> Tensor:
    batch = packed(bench.exam, torch.tensor([text]), head.target_layer_ids)
    batch["loss_mask"], anchors = torch.ones(1, LENGTH), LENGTH - _BLOCK  # so every position is one, in order
    logits: list[Tensor] = []
    with head.lm_head.register_forward_hook(lambda _, __, output: logits.append(output)):
        head(**batch, max_anchors=anchors, loss_config=_LOSSES)
    guesses = logits[0].argmax(2).view(anchors, _BLOCK)
    right = (SYMBOLS[guesses] if head.use_draft_vocab else guesses) == bench.exam.tokens[text].unfold(0, _BLOCK, 1)[:-1]
    return torch.cat([right[:, 1:], right.new_zeros(_BLOCK, DEPTH)])


def _of_speculators(bench: Bench) -> Case:
    folder, head = bench.folder / "dflash-speculators", _trained(bench, window=LENGTH, whole_vocabulary=False)
    head.save_pretrained(folder)
    miswirings: dict[str, dict[str, Any]] = {
        "taps reversed": {"aux_hidden_state_layer_ids": _TAPS[::-1]},
        "taps one early": {"aux_hidden_state_layer_ids": [tap - 1 for tap in _TAPS]},
    }
    return Case("`speculators`, causal", folder, partial(_hits, bench, head), miswirings)


def _of_the_authors(bench: Bench) -> Case:
    """The library cannot write this layout, but it reads it, and its guesses are those of what it has read."""
    folder, converted = bench.folder / "dflash-authors", bench.folder / "dflash-converted"
    own = _write_as_the_authors(_trained(bench, window=None, whole_vocabulary=True), bench.target, folder)
    DFlashConverter().convert(folder, converted, str(bench.target), validate=False)
    head = reloaded(DFlashDraftModel, converted)
    miswirings: dict[str, dict[str, Any]] = {
        "taps reversed": {"dflash_config": own | {"target_layer_ids": own["target_layer_ids"][::-1]}},
        "taps one late": {"dflash_config": own | {"target_layer_ids": _TAPS}},
    }
    return Case("authors', not causal", folder, partial(_hits, bench, head), miswirings)


def _write_as_the_authors(head: Any, target: Path, folder: Path) -> dict[str, Any]:
    """With no embedding and no output head. Returns its `dflash_config`."""
    folder.mkdir(parents=True, exist_ok=True)
    own = {"mask_token_id": _MASK, "target_layer_ids": [tap - 1 for tap in _TAPS]}
    config = head.config.transformer_layer_config.to_diff_dict() | {
        "architectures": ["DFlashDraftModel"],
        "block_size": _BLOCK,
        "num_target_layers": json.loads((target / "config.json").read_text())["num_hidden_layers"],
        "dflash_config": own,
    }
    (folder / "config.json").write_text(json.dumps(config))
    borrowed = "verifier_", "embed_tokens", "lm_head"
    tensors = {name: each for name, each in head.state_dict().items() if not name.startswith(borrowed)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return own


def main() -> int:
    bench = Bench.from_command_line("dflash", __doc__, steps=600)
    return bench.prove([_of_speculators(bench), _of_the_authors(bench)])


if __name__ == "__main__":
    sys.exit(main())
