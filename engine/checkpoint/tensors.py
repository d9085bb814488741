"""Where tensors come from: safetensors files, or a seeded generator."""

import json
import math
import mmap
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.checkpoint.files import one_line
from engine.errors import StartupError
from engine.saved import read_head

FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
_DTYPES: Mapping[str, torch.dtype] = MappingProxyType(
    {
        "BF16": torch.bfloat16,
        "F16": torch.float16,
        "F32": torch.float32,
        "F64": torch.float64,
        "F8_E4M3": torch.float8_e4m3fn,
        "F8_E5M2": torch.float8_e5m2,
        "F8_E8M0": torch.float8_e8m0fnu,
        "BOOL": torch.bool,
        "U8": torch.uint8,
        "I8": torch.int8,
        "I16": torch.int16,
        "I32": torch.int32,
        "I64": torch.int64,
    }
)


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether a tensor that some checkpoints lack is there."""

    def has_prefix(self, prefix: str) -> bool:
        """Whether any tensor's name begins so."""

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor may be a view of a mapped file: copy it and let it go."""

    def read_as(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        """The same for a part of a quantized matrix, whose writers disagree on axes of length 1."""


class _Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file


class StoredCheckpoint:
    """Reads each header once. The library reads it at every opening, and experts come as 100,000 tensors and more."""

    def __init__(self, source: str, paths: Sequence[Path]) -> None:
        self._source = source
        self._entries = {_of_text_model(name): entry for path in paths for name, entry in _header(path).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._entries)

    def dtype(self, name: str) -> torch.dtype:
        if name not in self._entries:
            raise StartupError(f"The weights of {self._source} lack the tensor {name}.")
        if (stored := self._entries[name].dtype) not in _DTYPES:
            raise StartupError(f"{name} of {self._source} is {stored}, a quantized format that is not supported.")
        return _DTYPES[stored]

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (dtype := self.dtype(name)) not in FLOATS:
            raise StartupError(f"{name} of {self._source} is {dtype}, a quantized format that is not supported.")
        if self._entries[name].shape != shape:
            raise self._misshapen(name, shape)
        return _map(self._entries[name], dtype)

    def read_as(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        if (dtype := self.dtype(name)) not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise StartupError(f"{name} of {self._source} is {dtype}, where {expected} is expected.")
        if [size for size in self._entries[name].shape if size != 1] != [size for size in shape if size != 1]:
            raise self._misshapen(name, shape)
        return _map(self._entries[name], dtype).view(shape)

    def _misshapen(self, name: str, shape: tuple[int, ...]) -> StartupError:
        stored = list(self._entries[name].shape)
        return StartupError(f"{name} of {self._source} has the shape {stored}, but config.json implies {list(shape)}.")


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

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def read_as(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        raise StartupError(f"Dummy weights lack the tensor {name}.")

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith(("norm.weight", "scalar", "scale")):
            return torch.ones(shape)
        count = math.prod(shape)
        pool = self._pool.roll(zlib.crc32(name.encode()) % self._POOL)[:count] * shape[-1] ** -0.5
        return pool.to(self._dtype).repeat(-(-count // self._POOL))[:count].view(shape)


def _of_text_model(name: str) -> str:
    """Beside a vision tower, the text model's tensors have one of two longer names."""
    name = name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)
    return name.removeprefix("model.") if name.startswith("model.mtp.") else name


def _header(path: Path) -> dict[str, _Entry]:
    read_head(path)  # names a Git LFS pointer as such
    try:
        # The library checks that the tensors' shapes and offsets agree, and that they fill the file.
        with safe_open(path, framework="pt"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged ({one_line(error)}); download it again.") from error
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({one_line(error)}).") from error
    header.pop("__metadata__", None)
    return {
        name: _Entry(path, each["dtype"], tuple(each["shape"]), start + each["data_offsets"][0])
        for name, each in header.items()
    }


def _map(entry: _Entry, dtype: torch.dtype) -> Tensor:
    """One mapping for each tensor: the pages of a mapping that stayed open would pile up in resident memory."""
    size, skipped = math.prod(entry.shape) * dtype.itemsize, entry.offset % mmap.ALLOCATIONGRANULARITY
    with entry.path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=entry.offset - skipped)
    octets = torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)
    return (octets.clone() if skipped % dtype.itemsize else octets).view(dtype).view(entry.shape)
