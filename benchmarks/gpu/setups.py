"""Deployments of published models' shapes, as plans with random weights, and requests for them."""

import json
import random
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from benchmarks.gpu.workload import QWEN_7B, Shape
from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.plan import Plan
from engine.protocol import Request, Sampling, Stopping
from engine.resolve import resolve
from test_support.models import write_tokenizer

Json = Mapping[str, Any]

GPTQ: Json = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}}
FP8: Json = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
QWEN_72B = Shape(layers=80, hidden=8192, intermediate=29_696, heads=64, kv_heads=8, head_dim=128, vocab=152_064)
QWEN_35B_A3B: Json = {
    **Shape(layers=40, hidden=2048, intermediate=512, heads=16, kv_heads=2, head_dim=256, vocab=248_320).config,
    "model_type": "qwen3_5_moe_text",
    "partial_rotary_factor": 0.25,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
}
QWEN_SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)


class Setup(NamedTuple):
    name: str
    target: Json
    draft: Json | None = None
    speculation: Json = MappingProxyType({"method": "none"})
    flags: Json = MappingProxyType({})

    def changed(self, **keys: object) -> "Setup":
        """With other keys in each model's config.json."""
        return self._replace(target={**self.target, **keys}, draft=self.draft and {**self.draft, **keys})

    def plan(self, folder: Path, **flags: Any) -> Plan:
        draft = self.draft and _write(folder / "draft", self.draft)
        speculation = SpeculativeConfig(model=draft or None, **self.speculation)
        flags = {"load_format": "dummy", "dtype": "bfloat16", "kernels": "triton", **self.flags, **flags}
        return resolve(Config(_write(folder / "target", self.target), speculative_config=speculation, **flags))


def drafting(depth: int) -> Json:
    return {"num_speculative_tokens": depth, "adaptive": False}


DENSE = Setup("Qwen2.5-7B in bf16", QWEN_7B.config)


def fill(
    engine: LocalEngine,
    count: int,
    context: int,
    sampling: Sampling = QWEN_SAMPLING,
    drafts: bool = False,
    beside: int = 0,
) -> None:
    """Add requests `beside` those that run, and step until all decode, or all draft. Each may make 1,000 tokens."""
    rng, stopping = random.Random(beside), Stopping(1000, ignore_eos=True)
    prompts = (tuple(rng.choices(range(3, 300), k=context)) for _ in range(count))
    engine.scheduler.add([Request(str(id), prompt, sampling, stopping) for id, prompt in enumerate(prompts, beside)])
    while True:
        outputs = engine.step()
        if ended := [output.finish for output in outputs if output.finish]:
            raise RuntimeError(f"A request ended before all were decoding: {ended[0]}")
        if sum(bool(output.draft_rows if drafts else output.tokens) for output in outputs) >= beside + count:
            return


def _write(folder: Path, config: Json) -> str:
    """The tokenizer is as large as the model's, since the sampler's work goes by that."""
    tokenizer = json.loads(write_tokenizer(folder).to_str())
    vocab = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokenizer["model"]["vocab"] = vocab | {f"#{id}": id for id in range(len(vocab), config["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(dict(config)))
    return str(folder)
