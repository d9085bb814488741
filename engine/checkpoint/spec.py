"""The facts of a model, as plain data that any process can hold."""

from dataclasses import dataclass
from typing import Literal, cast

from engine.checkpoint.layers import Attention, Experts, GatedDeltaNet, Layer, Norm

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
    revision: str | None  # on the hub, the commit that was resolved at deployment
    dtype: DType
    layers: tuple[Layer, ...]
    hidden: int
    vocab: int  # the embedding's rows, padding included
    max_positions: int  # with what the RoPE scaling adds
    rms_eps: float
    norm: Norm  # after the last layer
    tied_embeddings: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # logits become cap * tanh(logit / cap), unless it is 0
    quantization: Quantization | None = None  # if set, the weights are never rounded again

    @property
    def mixers(self) -> list[Attention | GatedDeltaNet]:
        return [cast(Attention | GatedDeltaNet, layer.mixer.body) for layer in self.layers]

    @property
    def fewest_heads(self) -> int:
        return min(mixer.heads for mixer in self.mixers)

    @property
    def recurrent(self) -> bool:
        """Whether a sequence has a state beside its keys and values."""
        return any(isinstance(mixer, GatedDeltaNet) for mixer in self.mixers)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(body, Experts) for layer in self.layers for body in layer.feed_forward.bodies)
