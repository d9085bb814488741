"""Tensors from a file that `torch.save` wrote, read by the unpickler that builds only tensors and plain values."""

import pickle
from pathlib import Path

import torch
from torch import Tensor

from engine.checkpoint.tensors import FLOATS
from engine.errors import StartupError
from engine.saved import read_head


class PickledCheckpoint:
    def __init__(self, source: str, path: Path) -> None:
        read_head(path)  # names a Git LFS pointer as such
        try:
            stored = torch.load(path, "cpu", weights_only=True)  # said outright, or the environment could turn it off
        except pickle.UnpicklingError as error:
            raise StartupError(f"{path} is damaged or holds more than tensors, so it is not loaded.") from error
        except Exception as error:  # its readers' errors share no narrower base
            raise StartupError(f"{path} is truncated or damaged, or is not from torch.save.") from error
        if not isinstance(stored, dict):
            raise StartupError(f"{path} must map names to tensors.")
        self._source = source
        self._tensors = {str(name): each.detach() for name, each in stored.items() if isinstance(each, Tensor)}
        for name, each in self._tensors.items():
            if each.layout != torch.strided or each.is_meta or each.is_nested:
                raise StartupError(f"{name} of {path} is not a dense tensor with values.")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors)

    def dtype(self, name: str) -> torch.dtype:
        if name not in self._tensors:
            raise StartupError(f"The weights of {self._source} lack the tensor {name}.")
        return self._tensors[name].dtype

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.read_as(name, shape, *FLOATS)

    def read_as(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        if (dtype := self.dtype(name)) not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise StartupError(f"{name} of {self._source} is {dtype}, where {expected} is expected.")
        if (stored := list(self._tensors[name].shape)) != list(shape):
            raise StartupError(
                f"{name} of {self._source} has the shape {stored}, but config.json implies {list(shape)}."
            )
        return self._tensors[name]
