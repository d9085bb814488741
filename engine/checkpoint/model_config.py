"""config.json as a family reads it: checked values, with the family's defaults for the keys that are missing."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from engine.checkpoint.layers import SILU, Activation, Layer, Norm, Rope
from engine.checkpoint.rope import FULL, SLIDING, read_rope
from engine.checkpoint.spec import DType, ModelSpec, Quantization
from engine.errors import StartupError

WIDEST_HEAD = 512
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": ("gelu",)}


@dataclass(frozen=True)
class ModelConfig:
    source: str
    revision: str | None
    dtype: DType
    quantization: Quantization | None
    max_model_len: int | None  # the flag's value
    values: Mapping[str, Any]
    ropes: Mapping[str, Mapping[str, Any]]  # by layer type

    def size(self, key: str, default: int | None = None, least: int = 1, most: float = math.inf) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"an integer from {least}" + (" up" if most == math.inf else f" to {most}"))
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self.values.get(key)) is None else value

    def require(self, key: str, *supported: object) -> None:
        """The key may also be missing."""
        if self.get(key) not in (None, *supported):
            raise StartupError(f"{self.source} sets {key} to {self.get(key)!r}, which is not supported.")

    def invalid(self, key: str, expected: str) -> StartupError:
        return StartupError(f"{key} of {self.source} must be {expected}, not {self.get(key)!r}.")

    def activation(self, key: str = "hidden_act") -> Activation:
        self.require(key, *_ACTIVATIONS)
        return _ACTIVATIONS[self.get(key, "silu")]

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers"))

    def by_layer(self, key: str, allowed: tuple[Any, ...], default: Iterable[Any]) -> list[Any]:
        values = self.get(key) or list(default)
        if not isinstance(values, list) or len(values) != len(self.layers) or any(v not in allowed for v in values):
            choices = " or ".join(map(str, allowed))
            raise StartupError(f"{key} of {self.source} must give {choices} for each of {len(self.layers)} layers.")
        return values

    def layer_types(self, period: int, other: str = SLIDING) -> list[str]:
        """Where they are not listed, the last layer of every `period` is a full one."""
        usual = (other if (index + 1) % period else FULL for index in self.layers)
        return self.by_layer("layer_types", (FULL, other), usual)

    def window(self, layer_type: str) -> int:
        window = self.size("sliding_window", 0, least=0)
        return window if layer_type == SLIDING and window < self.rope().max_positions else 0

    def heads(self, kv_heads: int | None = None, head_dim: int | None = None) -> tuple[int, int, int]:
        """The numbers of query heads and of KV heads, and their width."""
        heads = self.size("num_attention_heads")
        kv_heads = kv_heads or self.size("num_key_value_heads", heads)
        head_dim = head_dim or self.size("head_dim", self.size("hidden_size") // heads)
        if heads % kv_heads:
            raise StartupError(f"num_attention_heads of {self.source} must be a multiple of num_key_value_heads.")
        if head_dim % 2 or head_dim > WIDEST_HEAD:
            raise StartupError(f"head_dim of {self.source} must be even and at most {WIDEST_HEAD}, not {head_dim}.")
        return heads, kv_heads, head_dim

    def rope(self, layer_type: str = FULL, head_dim: int | None = None) -> Rope:
        positions = self.size("max_position_embeddings")
        return read_rope(self.ropes[layer_type], head_dim or self.heads()[2], positions, self.max_model_len)

    def model(self, layers: Iterable[Layer], norm_offset: float = 0.0, **traits: Any) -> ModelSpec:
        """`traits` are the fields of `ModelSpec` in which the family is unlike Llama."""
        usual: dict[str, Any] = {
            "hidden": self.size("hidden_size"),
            "vocab": self.size("vocab_size"),
            "max_positions": self.rope().max_positions,
            "rms_eps": self.number("rms_norm_eps"),
            "norm": Norm("model.norm.weight", norm_offset),
            "tied_embeddings": self.flag("tie_word_embeddings"),
            "quantization": self.quantization,
        }
        return ModelSpec(self.source, self.revision, self.dtype, tuple(layers), **usual | traits)
