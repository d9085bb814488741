"""Trains EAGLE-3 heads with the `speculators` library, and compares their acceptance there and in forerun."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel
from torch import Tensor
from transformers import LlamaConfig

from benchmarks.heads.language import LENGTH, SYMBOLS, train
from benchmarks.heads.proof import DEPTH, Bench, Case, draft_vocabulary, packed, reloaded

_TAPS = "eagle_aux_hidden_state_layer_ids"
_USUAL_TAPS = [2, 3, 4]  # of seven layers


def _trained(bench: Bench, taps: list[int], window: int | None, **options: bool) -> Any:
    torch.manual_seed(0)
    layer = bench.layers(1, LlamaConfig, window)
    head = Eagle3DraftModel.from_training_args(
        layer,
        verifier_name_or_path=str(bench.target),
        target_layer_ids=taps,
        ttt_steps=DEPTH,
        draft_attn_impl="eager",
        **draft_vocabulary(layer.vocab_size),
        **options,
    )
    losses = resolve_loss_config("kl_div", "eager")

    def loss() -> Tensor:
        batch = packed(bench.lessons, torch.randint(len(bench.lessons.tokens), (4,)), taps, shift=1)
        return head(**batch, ttt_steps=DEPTH, loss_config=losses)[1]

    train(head, loss, bench.steps, 1e-2)
    return head


@torch.no_grad()
def _hits(bench: Bench, head: Any, text: int) -> Tensor:
    batch = packed(bench.exam, torch.tensor([text]), head.target_layer_ids, shift=1)
    del batch["verifier_last_hidden_states"]
    tokens, hits = bench.exam.tokens[text], torch.zeros(LENGTH, DEPTH, dtype=torch.bool)
    for depth, guesses in enumerate(head(**batch, ttt_steps=DEPTH)):  # whose first row reads the second token
        following = tokens[2 + depth :]
        hits[1 : 1 + len(following), depth] = SYMBOLS[guesses[0, : len(following)]] == following
    return hits


def _of_speculators(bench: Bench) -> Case:
    taps, folder = [0, 2, 6], bench.folder / "eagle-speculators"
    head = _trained(bench, taps, window=16, norm_before_residual=True)
    head.save_pretrained(folder)
    miswirings: dict[str, dict[str, Any]] = {
        "taps reversed": {_TAPS: taps[::-1]},
        "residual before its norm": {"norm_before_residual": False},
    }
    return Case("`speculators`", folder, partial(_hits, bench, head), miswirings)


def _of_the_authors(bench: Bench) -> Case:
    """The library cannot write this layout, but it reads it, and its guesses are those of what it has read."""
    folder, converted = bench.folder / "eagle-authors", bench.folder / "eagle-converted"
    _write_as_the_authors(_trained(bench, _USUAL_TAPS, window=None, norm_before_residual=False), folder)
    Eagle3Converter().convert(folder, converted, str(bench.target), validate=False)
    head = reloaded(Eagle3DraftModel, converted)
    miswirings: dict[str, dict[str, Any]] = {
        "taps reversed": {_TAPS: _USUAL_TAPS[::-1]},
        "taps one late": {"eagle_config": {_TAPS: _USUAL_TAPS}},
        "residual after its norm": {"norm_before_residual": True},
    }
    return Case("authors', pickled", folder, partial(_hits, bench, head), miswirings)


def _write_as_the_authors(head: Any, folder: Path) -> None:
    """With no embedding, and no word of the taps."""
    folder.mkdir(parents=True, exist_ok=True)
    layer = head.config.transformer_layer_config.to_diff_dict()
    theta = layer.pop("rope_parameters")["rope_theta"]
    own = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": head.draft_vocab_size, "rope_theta": theta}
    (folder / "config.json").write_text(json.dumps(layer | own))
    tensors = {
        name.replace("layers.0.", "midlayer."): each
        for name, each in head.state_dict().items()
        if not name.startswith(("verifier_", "embed_tokens"))
    }
    torch.save(tensors, folder / "pytorch_model.bin")


def main() -> int:
    bench = Bench.from_command_line("eagle3", __doc__, steps=300)
    return bench.prove([_of_speculators(bench), _of_the_authors(bench)])


if __name__ == "__main__":
    sys.exit(main())
