"""Compares a trained model's logprobs with those of transformers in float32, beside transformers' own bfloat16.

The text is a prompt of each of some workloads, with forerun's greedy answer. The exit status is 1 if forerun is further
from float32 than transformers' bfloat16 is, or if speculation changes an answer.
"""

import argparse
import gc
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import machine
from deployments.cli.bench.command import at_least
from deployments.cli.bench.workloads import WORKLOADS
from engine.config import Config
from engine.local import LocalEngine
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Span
from engine.model.inputs import StateUse
from engine.model.weights import load_weights
from engine.plan import Plan
from engine.protocol import Request, Sampling, Stopping
from engine.resolve import resolve
from engine.worker.startup import start_worker
from forerun_kernels.select import load_kernels
from test_support.engine import Answer, accepted

_WORKLOADS = "chat", "edit", "json", "summary"
_MAX_MODEL_LEN = 2048


def _answers(plan: Plan, prompts: Sequence[list[int]], tokens: int) -> tuple[list[list[int]], bool, int]:
    """The whole texts; whether they and their logprobs are the same without drafts; the draft tokens accepted."""
    engine, texts, same, drafts = LocalEngine(start_worker(plan, grammars=False)), [], True, 0
    for prompt in prompts:
        request = Request("r", tuple(prompt), Sampling(), Stopping(tokens), logprobs=2)
        on, off = (engine.run([each])["r"] for each in (request, replace(request, max_draft_tokens=0, cache_salt="b")))
        texts.append([*prompt, *Answer.of(on).tokens])
        same, drafts = same and Answer.of(on) == Answer.of(off), drafts + accepted(on)
    return texts, same, drafts


def _ours(plan: Plan, texts: Sequence[list[int]]) -> Tensor:
    kernels, spec, size = load_kernels(plan.config.kernels), plan.target, plan.config.block_size
    cache = KVCache(spec, kernels, _MAX_MODEL_LEN // size, size)
    decoder = Decoder(spec, load_weights(spec, plan.config, kernels), cache, kernels, _MAX_MODEL_LEN)
    spans = (Span(text, 0, range(cache.blocks), len(text), StateUse(saves=((len(text), 0),))) for text in texts)
    return torch.cat([decoder.forward([span]).cpu().log_softmax(-1) for span in spans])


class _WideProducts(TorchFunctionMode):
    """torch sums bfloat16 products in float32 anyway, but is very slow at it on processors without that type."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and args[0].dtype == torch.bfloat16:
            wide: list[Any] = [each if each is None else each.float() for each in args]
            return func(*wide, **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


@torch.no_grad()
def _theirs(name: str, dtype: torch.dtype, texts: Sequence[list[int]]) -> Tensor:
    gc.collect()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    with _WideProducts():
        logits = [model(torch.tensor([text]), use_cache=False).logits[0] for text in texts]
    return torch.cat(logits).float().log_softmax(-1)


def _row(name: str, logprobs: Tensor, exact: Tensor) -> float:
    """With experts, the mean is mostly that of the few tokens whose routing a rounding has tipped."""
    divergences = (exact.exp() * (exact - logprobs)).sum(-1)
    agreeing = (logprobs.argmax(-1) == exact.argmax(-1)).float().mean().item()
    print(f"| {name} | {divergences.mean():.2g} | {divergences.median():.2g} | {agreeing:.1%} |", flush=True)
    return divergences.mean().item()


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="Memory must hold it in float32.")
    parser.add_argument("--max-tokens", type=at_least(1), default=48, help="Of each answer. Default: 48.")
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS, help="Default: all.")
    arguments = parser.parse_args(words)
    plan = resolve(Config(arguments.model, max_model_len=_MAX_MODEL_LEN))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    conversations = (WORKLOADS[name]()[0].body["messages"] for name in arguments.workloads)
    rendered = (
        tokenizer.apply_chat_template(each, add_generation_prompt=True, tokenize=False) for each in conversations
    )
    prompts = [tokenizer.encode(str(text), add_special_tokens=False) for text in rendered]
    texts, same, drafts = _answers(plan, prompts, arguments.max_tokens)
    print(f"{machine.describe()}; {arguments.model}, on {sum(map(len, texts)):,} tokens\n")
    print("| against transformers in float32 | mean KL | median KL | same likeliest token |\n" + "| --- " * 4 + "|")
    exact = _theirs(arguments.model, torch.float32, texts)
    theirs = _row("transformers in bfloat16", _theirs(arguments.model, torch.bfloat16, texts), exact)
    ours = _row(f"forerun in {plan.target.dtype}", _ours(plan, texts), exact)
    _row("with an FP8 KV cache", _ours(resolve(replace(plan.config, kv_cache_dtype="fp8")), texts), exact)
    verdict = "equal" if same else "DIFFER FROM"
    print(f"\nWith {drafts} draft tokens accepted, answers and logprobs {verdict} those without.")
    return int(ours > theirs or not same)


if __name__ == "__main__":
    sys.exit(main())
