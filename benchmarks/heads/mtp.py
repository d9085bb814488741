"""Proves the wiring of MTP heads by acceptance, since a miswired head still gives right answers.

For each family, this trains a small target and a small head with transformers' layers, and saves them as they are
published. forerun then drafts one token a step, and the trained modules guess at the same places of the same answers.
It fails if the two differ by over two points, or if a head with the halves of its input swapped does nearly as well.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.protocol import Request, Sampling, Stopping
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.families import HYBRIDS, write_family
from test_support.mtp import GemmaHead, QwenHead, load_target, rewrite

FAMILIES = (*HYBRIDS, "gemma4")
SYMBOLS, FIRST_SYMBOL, LENGTH, PROMPT = 12, 40, 24, 4
TOLERANCE, LEAST_LEAD = 0.02, 0.2


def text(count: int) -> Tensor:
    """[count, LENGTH]. A token follows from the first and the third before it, so a head needs its attention too."""
    table = torch.randint(SYMBOLS, (SYMBOLS, SYMBOLS), generator=torch.Generator().manual_seed(0))
    tokens = torch.randint(SYMBOLS, (count, LENGTH))
    for at in range(3, LENGTH):
        tokens[:, at] = table[tokens[:, at - 1], tokens[:, at - 3]]
    return tokens + FIRST_SYMBOL


def train(module: nn.Module, logits: Callable[[Tensor], Tensor], steps: int) -> None:
    """The last row of `logits` is for the token after the text."""
    optimizer = torch.optim.AdamW(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    for _ in range(steps):
        tokens = text(16)
        guessed = logits(tokens)[:, 2 - LENGTH : -1]
        nn.functional.cross_entropy(guessed.flatten(0, 1), tokens[:, 3:].flatten()).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    module.requires_grad_(False).eval()


def acceptance(folder: Path, prompts: Tensor, target: Any, head: Any) -> tuple[float, float, int]:
    """Of first draft tokens: forerun's share, that of `head`, and their number. The head is rounded as by default."""
    assistant = str(folder / "assistant") if isinstance(head, GemmaHead) else None
    speculation = SpeculativeConfig("mtp", assistant, num_speculative_tokens=1, adaptive=False)
    config = Config(str(folder), dtype="bfloat16", max_model_len=64, speculative_config=speculation)
    stopping = Stopping(max_tokens=LENGTH - PROMPT, ignore_eos=True)
    requests = [
        Request(str(number), tuple(prompt), Sampling(temperature=0.0), stopping)
        for number, prompt in enumerate(prompts.tolist())
    ]
    outputs = LocalEngine(start_worker(resolve(config), threads=1, grammars=False)).run(requests)
    answers, places, accepted = [], [], 0
    for number, request in enumerate(requests):
        tokens = list(request.prompt)
        for output in outputs[request.id]:
            places += [(number, len(tokens))] * len(output.drafted_by)
            accepted += output.accepted
            tokens += output.tokens
        answers.append(tokens)
    guesses = head.first_logits(target, torch.tensor(answers)).argmax(-1).tolist()
    right = sum(guesses[number][at - 2] == answers[number][at] for number, at in places)
    return accepted / len(places), right / len(places), len(places)


def swap_halves(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As if the state came before the token's embedding."""
    joins = tensors.keys() & {"mtp.fc.weight", "pre_projection.weight"}
    return tensors | {name: tensors[name].roll(tensors[name].shape[1] // 2, 1) for name in joins}


def prove(family: str, folder: Path, steps: int) -> bool:
    torch.manual_seed(0)
    hybrid = family in HYBRIDS
    keys = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]} if hybrid else {}
    config = transformers.AutoConfig.from_pretrained(write_family(folder, family, **keys))
    fresh = transformers.AutoModelForCausalLM.from_config(config)
    train(fresh, lambda tokens: fresh(tokens, use_cache=False).logits, steps)
    fresh.save_pretrained(folder)
    target = load_target(folder).requires_grad_(False)
    head = QwenHead(target) if hybrid else GemmaHead(target)
    train(head, lambda tokens: head.first_logits(target, tokens), steps)
    head.save(head_folder := folder if hybrid else folder / "assistant")

    prompts = text(200)[:, :PROMPT]
    ours, reference, count = acceptance(folder, prompts, target, head)
    rewrite(head_folder, swap_halves)
    miswired = acceptance(folder, prompts, target, head)[0]
    print(f"| {family} | {count:,} | {reference:.1%} | {ours:.1%} | {miswired:.1%} |", flush=True)
    return abs(ours - reference) <= TOLERANCE and ours - miswired >= LEAST_LEAD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--steps", type=int, default=250, help="of training, for the target and for the head")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    print("| family | drafts | reference | forerun | miswired |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        proven = [prove(family, Path(scratch, family), options.steps) for family in options.families]
    sys.exit(0 if all(proven) else "A head's acceptance is unlike its reference's, or too near a miswired one's.")


if __name__ == "__main__":
    main()
