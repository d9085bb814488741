"""Compares forerun's acceptance of a head with that of the `speculators` library, at the same places of one text."""

import argparse
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PretrainedConfig

from benchmarks.heads.language import LENGTH, PROMPT, SYMBOLS, Texts, answers, trained_target
from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.protocol import Request, Sampling, Stopping
from engine.resolve import resolve
from engine.worker.startup import start_worker

DEPTH = 3
_MOST_GAP = 0.02
_MARGIN = 10  # the library guesses nothing this near a text's end

Hits = Callable[[int], Tensor]
"""For a text's number, bool [LENGTH, DEPTH]: whether the library guesses each next token from the one at a position."""


class Case(NamedTuple):
    name: str
    folder: Path
    hits: Hits
    miswirings: Mapping[str, dict[str, Any]]  # each replaces keys of config.json


class Bench(NamedTuple):
    method: str
    folder: Path
    target: Path
    lessons: Texts
    exam: Texts
    steps: int

    @classmethod
    def from_command_line(cls, method: str, description: str | None, steps: int) -> "Bench":
        parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        parser.add_argument("--steps", type=int, default=steps, help="Of training, for each head.")
        parser.add_argument("--out", type=Path, default=Path("build/heads"), help="For the target and the heads.")
        arguments = parser.parse_args()
        torch.set_num_threads(1)
        folder = arguments.out.resolve()
        target = trained_target(folder / "target")
        lessons, exam = answers(target, 256, 2), answers(target, 128, 3)
        return cls(method, folder, folder / "target", lessons, exam, arguments.steps)

    def prove(self, cases: Sequence[Case]) -> int:
        """Prints a table, and returns the exit status."""
        print(
            "| head | places | first token: forerun | library | tokens a draft: forerun | library | int8 | miswired |"
        )
        print("| --- " * 8 + "|")
        failures = []
        for name, folder, hits, miswirings in cases:
            ours = self._accepted(folder)
            runs = [hits(text).int().cumprod(1).sum(1).tolist() for text in range(len(self.exam.tokens))]
            theirs = {(text, at): runs[text][at] for text, at in ours}
            wrong = {how: _first(self._accepted(self._edited(folder, keys))) for how, keys in miswirings.items()}
            cells = [name, len(ours), *(f"{_first(each):.1%}" for each in (ours, theirs))]
            cells += [f"{fmean(each.values()):.3f}" for each in (ours, theirs)]
            cells += [f"{_first(self._accepted(folder, 'int8')):.1%}"]
            print("|", *(f"{cell} |" for cell in cells), ", ".join(f"{how} {wrong[how]:.1%}" for how in wrong), "|")
            if abs(_first(ours) - _first(theirs)) > _MOST_GAP:
                failures.append(f"{name}: forerun is not within {_MOST_GAP:.0%} of the library.")
            if _first(theirs) - max(wrong.values()) <= _MOST_GAP:
                failures.append(f"{name}: a miswired head would pass too, so nothing is shown.")
        print(*failures, sep="\n")
        return int(bool(failures))

    def _accepted(self, head: Path, quantization: Literal["none", "int8"] = "none") -> dict[tuple[int, int], int]:
        """How many tokens of each draft were right, by its text and the position of the token before it."""
        drafts = SpeculativeConfig(
            self.method, str(head), num_speculative_tokens=DEPTH, adaptive=False, quantization=quantization
        )
        config = Config(str(self.target), speculative_config=drafts, num_gpu_blocks_override=512)
        texts, stopping = self.exam.tokens.tolist(), Stopping(max_tokens=LENGTH - PROMPT, ignore_eos=True)
        greedy = Sampling(temperature=0.0)
        requests = [Request(str(id), tuple(text[:PROMPT]), greedy, stopping) for id, text in enumerate(texts)]
        accepted = {}
        for id, outputs in LocalEngine(start_worker(resolve(config), 1)).run(requests).items():
            known = texts[int(id)][:PROMPT]
            for output in outputs:
                if len(output.drafted_by) == DEPTH and len(known) < LENGTH - _MARGIN:
                    accepted[int(id), len(known) - 1] = output.accepted
                known += output.tokens
            if known != texts[int(id)]:
                raise RuntimeError(f"forerun and transformers answer prompt {id} differently.")
        return accepted

    def _edited(self, head: Path, keys: dict[str, Any]) -> Path:
        copy = shutil.copytree(head, self.folder / "miswired" / head.name, dirs_exist_ok=True)
        (copy / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | keys))
        return copy

    def layers(self, count: int, kind: type[PretrainedConfig], window: int | None = None) -> PretrainedConfig:
        """A head's layers, sized like the target's."""
        target = json.loads((self.target / "config.json").read_text())
        sizes = {key: value for key, value in target.items() if key.endswith(("_size", "_heads", "_dim"))}
        kinds = ["sliding_attention" if window else "full_attention"] * count
        sliding = {"layer_types": kinds, "sliding_window": window, "use_sliding_window": bool(window)}
        return kind.from_dict(sizes | sliding | {"num_hidden_layers": count, "initializer_range": 0.08})


def draft_vocabulary(vocab: int) -> dict[str, Any]:
    """The arguments of `from_training_args` for a head that knows only the language's tokens."""
    offsets = SYMBOLS - torch.arange(len(SYMBOLS))
    return {"draft_vocab_size": len(SYMBOLS), "d2t": offsets, "t2d": torch.isin(torch.arange(vocab), SYMBOLS)}


def reloaded(kind: Any, folder: Path) -> Any:
    """A head as the library reads it, with the attention that needs no compiler."""
    config = kind.config_class.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return kind.from_pretrained(folder, config=config)


def packed(texts: Texts, numbers: Tensor, taps: Sequence[int], shift: int = 0) -> dict[str, Tensor]:
    """Some texts as one batch of the library's. Each position's tapped states go with the token `shift` later."""
    length = LENGTH - shift
    tapped = torch.cat([texts.layer_inputs[tap, numbers, :length] for tap in taps], 2)
    batch = {
        "hidden_states": tapped,
        "input_ids": texts.tokens[numbers, shift:],
        "verifier_last_hidden_states": texts.last_output[numbers, shift:],
        "document_ids": torch.arange(len(numbers))[:, None].expand(-1, length),
        "position_ids": torch.arange(shift, LENGTH).expand(len(numbers), -1),
        "loss_mask": (torch.arange(shift, LENGTH) >= PROMPT).expand(len(numbers), -1),
    }
    return {name: each.flatten(0, 1)[None] for name, each in batch.items()}


def _first(accepted: Mapping[tuple[int, int], int]) -> float:
    return fmean(count > 0 for count in accepted.values())
