"""Proves the wiring of MTP heads by acceptance, since a miswired head still gives right answers.

For each kind, this trains a small target and a small head: Qwen's with the `speculators` library, and Gemma 4's with
transformers' classes. forerun and that code then read the same files, and guess at the same places of the same answers.
It fails if they differ by over two points, or if a miswired head does nearly as well.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from speculators.convert.mtp import MTP_EXACT_REMAP, MTP_PREFIX_REMAP
from speculators.models.mtp import MTPDraftModel
from torch import Tensor, nn

from benchmarks.heads.language import train
from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.protocol import Request, Sampling, Stopping
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.families import HYBRIDS, write_family
from test_support.mtp import GemmaHead, QwenHead, load_target, rewrite

_SYMBOLS, _FIRST_SYMBOL, _LENGTH, _PROMPT, _VOCAB = 12, 40, 24, 4, 544
_BATCH, _LESSONS, _PROMPTS, _RATE = 16, 512, 200, 6e-3
_SLIPS = 0.25  # of an assistant's lessons, or it learns to infer its own token from the target's KV
_MOST_GAP, _LEAST_LEAD = 0.02, 0.1

_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 34, "centroid_intermediate_top_k": 3}
_ASSISTANTS: Mapping[str, dict[str, Any]] = {"gemma4": {}, "gemma4-edge": _CLUSTERS, "gemma4-unified": {}}

Tensors = dict[str, Tensor]


class Head(NamedTuple):
    folder: Path  # that holds its tensors
    guess: Callable[[Tensor], Tensor]  # by the reference: for [texts, length], column p guesses the token at p + 2


def _text(count: int, slips: float = 0.0) -> Tensor:
    """A token follows from the first and the third before it, so a head needs its attention too."""
    table = torch.randint(_SYMBOLS, (_SYMBOLS, _SYMBOLS), generator=torch.Generator().manual_seed(0))
    tokens = torch.randint(_SYMBOLS, (count, _LENGTH))
    for at in range(3, _LENGTH):
        tokens[:, at] = table[tokens[:, at - 1], tokens[:, at - 3]]
        if slips:
            tokens[:, at] = torch.randint(_SYMBOLS, (count,)).where(torch.rand(count) < slips, tokens[:, at])
    return tokens + _FIRST_SYMBOL


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _trained_target(kind: str, folder: Path, steps: int) -> Any:
    write_family(folder, kind, vocab_size=_VOCAB, **_TWO_LAYERS if kind in HYBRIDS else {})
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))

    def loss() -> Tensor:
        tokens = _text(_BATCH)
        return _loss(model(tokens, use_cache=False).logits[:, 2:-1], tokens[:, 3:])

    train(model, loss, steps, _RATE)
    model.save_pretrained(folder)
    return load_target(folder).requires_grad_(False)


def _qwen_head(target: Any, folder: Path, steps: int) -> Head:
    """It reads the target's state after the final norm, as it does in vLLM."""

    def read() -> Any:
        return MTPDraftModel.from_training_args(
            target.config, num_speculative_steps=1, verifier_name_or_path=str(folder)
        )

    def states(tokens: Tensor) -> Tensor:
        return target.model(tokens, use_cache=False).last_hidden_state

    def loss() -> Tensor:
        chosen = torch.randint(_LESSONS, (_BATCH,))
        return head(lessons[chosen], lesson_states[chosen])[1]

    QwenHead(target).save(folder, stacked=True)  # the library only fine-tunes, so this is where it starts
    head, lesson_states = read(), states(lessons := _text(_LESSONS))
    train(head, loss, steps, _RATE)
    trained = {_published(name): each for name, each in head.state_dict().items() if name.startswith("mtp_layers.")}
    rewrite(folder, lambda stored: stored | trained)
    reference = read().eval()
    return Head(folder, lambda tokens: reference(tokens, states(tokens))[0][0].argmax(-1))


def _published(name: str) -> str:
    """By the library's own table of names."""
    pairs = *MTP_EXACT_REMAP.items(), *MTP_PREFIX_REMAP
    return next(stored + name.removeprefix(own) for stored, own in pairs if name.startswith(own))


def _assistant(target: Any, folder: Path, steps: int, keys: dict[str, Any]) -> Head:
    head = GemmaHead(target, **keys)
    if clusters := head.assistant.masked_embedding:
        clusters.token_ordering.copy_(order := torch.randperm(_VOCAB))
        cluster_of = order.argsort() // clusters.vocab_size_per_centroid

    def loss() -> Tensor:
        tokens = _text(_BATCH, _SLIPS)
        outputs, labels = head.first_outputs(target, tokens)[:, 1:-1], tokens[:, 3:]
        of_clusters = _loss(clusters.centroids(outputs), cluster_of[labels]) if clusters else 0
        return _loss(head.assistant.lm_head(outputs), labels) + of_clusters

    def guess(tokens: Tensor) -> Tensor:
        return torch.stack([head.batch_logits(target, tokens[:, :end]).argmax(-1) for end in range(2, _LENGTH)], 1)

    train(head, loss, steps, _RATE)
    head.save(folder)
    head.assistant = load_target(folder)
    return Head(folder, guess)


def _drafts(target: Path, head: Path, prompts: Tensor, rounded: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each is [texts, length]: forerun's answers, where it drafted, and where it was right.

    `rounded` is how it serves by default, in bfloat16 and with a narrow head.
    """
    drafts = SpeculativeConfig(
        "mtp", str(head), num_speculative_tokens=1, adaptive=False, quantization="auto" if rounded else "none"
    )
    config = Config(str(target), dtype="bfloat16" if rounded else "auto", max_model_len=64, speculative_config=drafts)
    greedy, stopping = Sampling(temperature=0.0), Stopping(max_tokens=_LENGTH - _PROMPT, ignore_eos=True)
    requests = [Request(str(id), tuple(prompt), greedy, stopping) for id, prompt in enumerate(prompts.tolist())]
    answers, (drafted, right) = prompts.tolist(), torch.zeros(2, len(prompts), _LENGTH, dtype=torch.bool)
    for id, outputs in LocalEngine(start_worker(resolve(config), threads=1, grammars=False)).run(requests).items():
        for output in outputs:
            place = int(id), len(answers[int(id)])
            drafted[place], right[place] = bool(output.drafted_by), bool(output.accepted)
            answers[int(id)] += output.tokens
    return torch.tensor(answers), drafted, right


def _swap_halves(tensors: Tensors) -> Tensors:
    """As if the state came before the token's embedding."""
    joins = tensors.keys() & {"mtp.fc.weight", "pre_projection.weight"}
    return tensors | {name: tensors[name].roll(tensors[name].shape[1] // 2, 1) for name in joins}


def _blind(tensors: Tensors) -> Tensors:
    """As if attention found the wrong keys: it weighs all positions alike."""
    own = "mtp." if "mtp.fc.weight" in tensors else "model."
    return tensors | {name: 0 * each for name, each in tensors.items() if name.startswith(own) and ".q_proj." in name}


def _prove(kind: str, folder: Path, target_steps: int, steps: int) -> list[str]:
    """Prints a row of the table, and returns the failures."""

    def acceptance(head: Path, rounded: bool = False) -> float:
        _, drafted, right = _drafts(folder, head, prompts, rounded)
        return float(right[drafted].float().mean())

    torch.manual_seed(0)
    target = _trained_target(kind, folder, target_steps)
    if kind in HYBRIDS:
        head = _qwen_head(target, folder, steps)
    else:
        head = _assistant(target, folder / "assistant", steps, _ASSISTANTS[kind])
    prompts = _text(_PROMPTS)[:, :_PROMPT]
    answers, drafted, right = _drafts(folder, head.folder, prompts, rounded=False)
    with torch.no_grad():
        hits = head.guess(answers) == answers[:, 2:]
    right, hits = right[drafted], hits[drafted[:, 2:]]
    ours, theirs = float(right.float().mean()), float(hits.float().mean())
    miswired = []
    for change in _swap_halves, _blind:
        rewrite(copy := shutil.copytree(head.folder, folder.with_name(kind + change.__name__)), change)
        miswired.append(acceptance(copy))
    shares = theirs, ours, acceptance(head.folder, rounded=True), *miswired
    print(
        f"| {kind} | {len(right):,} | {int((right != hits).sum())} |",
        *(f"{share:.1%} |" for share in shares),
        flush=True,
    )
    failures = []
    if not abs(ours - theirs) <= _MOST_GAP:
        failures.append(f"{kind}: forerun is not within {_MOST_GAP:.0%} of the reference.")
    if not ours - max(miswired) >= _LEAST_LEAD:
        failures.append(f"{kind}: a miswired head comes within {_LEAST_LEAD:.0%}, so nothing is shown.")
    return failures


def main() -> None:
    parser, kinds = argparse.ArgumentParser(description=__doc__), (*HYBRIDS, *_ASSISTANTS)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds, help="The default is all.")
    parser.add_argument("--target-steps", type=int, default=250, help="Of training, for each target.")
    # A head that is always right has margins that would hide a small fault.
    parser.add_argument("--steps", type=int, default=120, help="Of training, for each head.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    print("| kind | drafts | verdicts that differ | reference | forerun | rounded | halves swapped | blind attention |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        steps = options.target_steps, options.steps
        failures = [each for kind in options.kinds for each in _prove(kind, Path(scratch, kind), *steps)]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
