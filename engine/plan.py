"""The configuration joined with the facts of its models: plain data, resolved once and sent to every process."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.checkpoint.spec import ROUNDINGS, ModelSpec
from engine.config import Config
from engine.protocol import Sampling
from engine.tokenizer_spec import TokenizerSpec


@dataclass(frozen=True)
class DraftSpec:
    """A proposer whose guesses cost a pass: what it loads, where it runs, and what it needs of the target."""

    method: str  # names its line in `engine.drafting.registry`
    ranks: int  # it runs on rank 0 alone, or on all
    model: ModelSpec | None = None  # a checkpoint of its own, whose KV takes the target's block ids
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    options: Mapping[str, Any] = field(default_factory=dict)  # plain values that only it reads


@dataclass(frozen=True)
class Plan:
    config: Config
    target: ModelSpec
    tokenizer: TokenizerSpec
    max_model_len: int
    eos_ids: tuple[int, ...]
    sampling_defaults: Sampling
    draft: DraftSpec | None = None
    max_new_tokens: int | None = None  # the limit of a request that names none
    replicas_per_machine: int = 1  # on CPUs, they divide its cores and its memory

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names that requests may use; replies and metrics carry the first."""
        return self.config.served_model_name or (self.config.model,)

    @property
    def target_bits(self) -> int | None:
        """What the target is rounded to at load, if at all."""
        return ROUNDINGS.get(self.config.quantization or "")

    @property
    def model_fingerprint(self) -> tuple[object, ...]:
        """Replicas give the same tokens for the same request if this is equal. A redeployment may change it."""
        config = self.config
        weights = self.target, self.target_bits, config.load_format, config.kernels, config.tensor_parallel_size
        return *weights, hashlib.sha256(self.tokenizer.compressed_json).digest(), self.max_model_len, self.eos_ids

    @property
    def models(self) -> tuple[ModelSpec, ...]:
        """The checkpoints to load."""
        return (self.target, self.draft.model) if self.draft and self.draft.model else (self.target,)

    @property
    def has_experts(self) -> bool:
        return any(model.has_experts for model in self.models)

    @property
    def draft_max_len(self) -> int:
        """The draft model rests in longer contexts."""
        return min(self.max_model_len, self.config.speculative_config.max_model_len or self.max_model_len)
