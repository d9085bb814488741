"""The configuration joined with the facts of its models: plain data, resolved once and sent to every process."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from engine.config import Config
from engine.protocol import Sampling

if TYPE_CHECKING:
    from engine.model.eagle_spec import EagleSpec

DType = Literal["bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint stores its quantized projections."""

    method: Literal["gptq", "awq"]
    bits: int
    group_size: int  # inputs that share a scale; -1 is all of them
    act_order: bool
    zero_offset: int  # what to add to a stored zero point


@dataclass(frozen=True)
class ModelSpec:
    source: str  # a hub name or an absolute folder
    revision: str | None
    dtype: DType
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int  # the embedding's rows, padding included
    max_positions: int  # with what the RoPE scaling adds
    rms_eps: float
    rope_frequencies: tuple[float, ...]  # radians a position, for each of head_dim / 2 pairs
    tied_embeddings: bool
    attention_bias: bool  # on queries, keys and values
    mlp_bias: bool
    output_bias: bool = False  # on attention's output
    head_norms: bool = False  # an RMSNorm on each head of queries and of keys
    fused: bool = False  # the checkpoint stores qkv_proj and gate_up_proj
    windows: tuple[int, ...] = ()  # by layer, the positions that a row sees, where 0 is all; empty if all are 0
    rope_scale: float = 1.0  # multiplies queries and keys as they are rotated
    quantization: Quantization | None = None  # if set, the weights are never rounded again


@dataclass(frozen=True)
class Plan:
    config: Config
    target: ModelSpec
    draft: ModelSpec | None
    max_model_len: int
    eos_ids: tuple[int, ...]
    sampling_defaults: Sampling
    eagle: "EagleSpec | None" = None  # never beside `draft`
    replicas_per_machine: int = 1  # on CPUs, they divide its cores and its memory

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names that requests may use; replies and metrics carry the first."""
        return self.config.served_model_name or (self.config.model,)

    @property
    def lineage(self) -> tuple[object, ...]:
        """Replicas give the same tokens for the same request if this is equal. A redeployment may change it."""
        config = self.config
        weights = self.target, config.load_format, config.kernels, config.tensor_parallel_size
        return *weights, config.tokenizer, self.max_model_len, self.eos_ids

    @property
    def draft_ranks(self) -> int:
        """How many ranks run `draft`: 1, or all. By default all, if it has a head for each."""
        ranks = self.config.tensor_parallel_size
        default = ranks if self.draft and self.draft.heads >= ranks else 1
        return self.config.speculative_config.draft_tensor_parallel_size or default
