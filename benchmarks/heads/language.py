"""A made-up language that a tiny target learns in seconds: each token follows from the two before it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Qwen3Config, Qwen3ForCausalLM

from test_support.models import write_tokenizer

SYMBOLS = torch.arange(40, 40 + 3 * 20, 3)  # with gaps, so that a draft vocabulary needs its map
PROMPT, LENGTH = 8, 48
_SLIPS = 0.05  # of the tokens that the target learns from


class Texts(NamedTuple):
    """Prompts with the target's greedy answers."""

    tokens: Tensor  # [texts, LENGTH]
    layer_inputs: Tensor  # [layers, texts, LENGTH, hidden]
    last_output: Tensor  # [texts, LENGTH, hidden], before the final norm


def _sample(count: int) -> Tensor:
    size, rule = len(SYMBOLS), torch.Generator().manual_seed(1)
    # Each column is a permutation, so no two pairs lead to the same pair, and texts do not fall into one short loop.
    following = torch.rand(size, size, generator=rule).argsort(0)
    text = torch.randint(size, (count, LENGTH))
    for at in range(2, LENGTH):
        text[:, at] = text[:, at].where(torch.rand(count) < _SLIPS, following[text[:, at - 2], text[:, at - 1]])
    return SYMBOLS[text]


def train(model: torch.nn.Module, loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    model.eval()


def trained_target(folder: Path, steps: int = 500) -> Qwen3ForCausalLM:
    """It is kept in `folder`, and trained only if that has none."""
    if not (folder / "model.safetensors").exists():
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        vocab = write_tokenizer(folder).get_vocab_size()
        shape = {"vocab_size": vocab, "num_hidden_layers": 7, "head_dim": 16, "max_position_embeddings": 512}
        model = Qwen3ForCausalLM(Qwen3Config.from_dict(sizes | shape | {"initializer_range": 0.08}))

        def loss() -> Tensor:
            text = _sample(8)
            return model(text, labels=text).loss

        train(model, loss, steps, 5e-3)
        model.save_pretrained(folder)
    return Qwen3ForCausalLM.from_pretrained(folder)


@torch.no_grad()
def answers(target: Qwen3ForCausalLM, count: int, seed: int) -> Texts:
    torch.manual_seed(seed)
    prompts = _sample(count)[:, :PROMPT]
    tokens: Any = target.generate(prompts, max_length=LENGTH, do_sample=False)
    last: list[Tensor] = []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        states = target.model(tokens, output_hidden_states=True).hidden_states
    return Texts(tokens, torch.stack(states[:-1]), last[0])
