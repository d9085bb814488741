"""The facts of a model, as plain data that any process can hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, cast

from engine.checkpoint.layers import Attention, Experts, GatedDeltaNet, Layer, MtpHead, Norm

DType = Literal["bfloat16", "float16", "float32"]

ROUNDINGS: Mapping[str, int] = MappingProxyType({"int8": 8, "int4": 4})
"""The values of --quantization that round a checkpoint at load, with their bits."""


@dataclass(frozen=True)
class Scheme:
    """How some of a checkpoint's matrices are quantized. A block of weights shares a scale."""

    kind: Literal["int", "fp", "nvfp", "mxfp"]
    bits: int
    group_size: int = -1  # the inputs of a block; -1 is all of them
    block_outputs: int = 1  # likewise
    symmetric: bool = False  # no zero points are stored
    act_order: bool = False  # each input's group is stored
    targets: tuple[str, ...] = ("Linear",)  # modules: by name, by a regular expression after "re:", or by class

    def __str__(self) -> str:
        return f"{self.kind}{self.bits}"

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        """In a matrix of this shape."""
        return (
            outputs if self.block_outputs == -1 else self.block_outputs,
            inputs if self.group_size == -1 else self.group_size,
        )


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint stores its quantized projections."""

    method: str  # a key of `engine.checkpoint.formats.FORMATS`
    schemes: tuple[Scheme, ...]
    ignore: tuple[str, ...] = ()  # modules that stay unquantized, written as targets are
    zero_offset: int = 0  # what to add to a stored zero point

    def __str__(self) -> str:
        kinds = " and ".join(dict.fromkeys(map(str, self.schemes)))
        return kinds if kinds == self.method else f"{self.method} {kinds}"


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
    stored_vocab: int = 0  # if a tied embedding stores fewer rows than `vocab`; the others repeat its first ones
    head_rows: int | None = None  # a draft may score only this many tokens, those with the lowest ids
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # logits become cap * tanh(logit / cap), unless it is 0
    quantization: Quantization | None = None  # if set, the weights are never rounded again
    may_be_pickled: bool = False  # only a head may, since many are published in no other form
    mtp: MtpHead | None = None  # what the family publishes; the tensors may be missing
    prefix: str = ""  # of its tensors' names, if it is only a part of its checkpoint
    fp8_cache: bool = False

    @property
    def cache_dtype(self) -> str:
        """torch's name for the type of its keys and values."""
        return "float8_e4m3fn" if self.fp8_cache else self.dtype

    @property
    def logits(self) -> int:
        """How many tokens the output head scores."""
        return self.head_rows or self.vocab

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
