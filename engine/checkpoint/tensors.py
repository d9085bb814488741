"""Where tensors come from: safetensors files, or a seeded generator."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.checkpoint.files import one_line
from engine.errors import StartupError
from engine.saved import read_head


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether a tensor that some checkpoints lack is there."""

    def has_prefix(self, prefix: str) -> bool:
        """Whether any tensor's name begins so."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor may be a view of a mapped file: copy it and let it go."""

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The same for an int32 tensor."""


class StoredCheckpoint:
    def __init__(self, source: str, paths: Sequence[Path]) -> None:
        self._source = source
        self._paths = {_of_text_model(name): (path, name) for path in paths for name in _tensor_names(path)}

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._paths)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._open(name, shape)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise StartupError(f"{name} of {self._source} is {tensor.dtype}, a quantized format that is not supported.")
        return tensor

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._open(name, shape)
        if tensor.dtype != torch.int32:
            raise StartupError(f"{name} of {self._source} is {tensor.dtype}, where torch.int32 is expected.")
        return tensor

    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._paths:
            raise StartupError(f"The weights of {self._source} lack the tensor {name}.")
        # One mapping for each tensor: the pages of a mapping that stayed open would pile up in resident memory.
        path, name = self._paths[name]
        with safe_open(path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} of {self._source} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}."
            )
        return tensor


class DummyCheckpoint:
    """Random weights that keep activations in range. They repeat a pool, since drawing billions takes a minute."""

    _POOL = 1_000_003  # a prime, so that rows do not repeat with it

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pool = torch.randn(self._POOL, generator=torch.Generator().manual_seed(0))

    def __contains__(self, name: str) -> bool:
        return False

    def has_prefix(self, prefix: str) -> bool:
        return False

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        raise StartupError(f"Dummy weights lack the tensor {name}.")

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith(("norm.weight", "scalar", "scale")):
            return torch.ones(shape)
        count = math.prod(shape)
        pool = self._pool.roll(zlib.crc32(name.encode()) % self._POOL)[:count] * shape[-1] ** -0.5
        return pool.to(self._dtype).repeat(-(-count // self._POOL))[:count].view(shape)


def _of_text_model(name: str) -> str:
    """Beside a vision tower, the text model's tensors have one of two longer names."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)


def _tensor_names(path: Path) -> list[str]:
    read_head(path)  # names a Git LFS pointer as such
    try:
        with safe_open(path, framework="pt") as file:
            return list(file.keys())
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged ({one_line(error)}); download it again.") from error
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({one_line(error)}).") from error
