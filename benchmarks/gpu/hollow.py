"""The Triton back end with no device: the host does all its work, and no kernel runs."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

from engine.checkpoint.formats.targets import is_ignored, scheme_for
from engine.checkpoint.projections import Cut, Outputs, Projections, Weight
from engine.ranks.peers import Peers
from engine.worker import self_test
from forerun_kernels.cuda import CudaPlatform
from forerun_kernels.gpu import TritonKernels, backend, matrix, sampler
from forerun_kernels.gpu.matrix import TiledMatrix
from forerun_kernels.protocol import MemoryUsage, Minifloats, Quantized

_META = torch.device("meta")
_RESULT = 1.0, 0.0, 0.0, 0.1  # the sampler's, after the token: it leads clearly
_FREE_BYTES = 64 << 30


class Twins(Peers):
    """Rank 0, whose followers agree with it in everything."""

    def exchange(self, value: Any, patient: bool = True) -> list[Any]:
        return [value] * self.size


class _Platform(CudaPlatform):
    needs_self_test = False

    def free_bytes(self) -> int:
        return _FREE_BYTES

    def measure(self, available: int, rehearse: Callable[[], object]) -> MemoryUsage:
        rehearse()
        gc.collect()
        return MemoryUsage(available, available, 0)


@contextlib.contextmanager
def hollow(
    device: torch.device, launch: Callable[..., None], wait: Callable[[], None], tokens: range
) -> Iterator[None]:
    """Workers that start within it compute on `device`, and draw evenly from `tokens`.

    `launch` stands for Triton's `JITFunction.run`.
    """
    with (
        patch.object(JITFunction, "run", lambda *arguments, **options: launch(*arguments, **options)),
        patch.object(backend, "current_gpu", lambda: device),
        patch.object(matrix, "has_tensor_memory", lambda: False),
        patch.object(backend, "CudaPlatform", _Platform),
        patch.object(torch.cuda, "get_device_name", lambda _: "no device"),
        patch.object(torch.cuda, "synchronize", wait),
        patch.object(self_test, "check_passes", lambda _: None),
        patch.object(sampler, "download", partial(_results, np.random.default_rng(0), tokens)),
        patch.object(sampler, "likeliest", _within(sampler.likeliest)),
    ):
        yield


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    """Matrices load as shapes on the meta device. Equal ones are packed once."""
    packed: dict[object, TiledMatrix] = {}

    def pack(_: object, weight: Weight, bias: Tensor | None = None) -> TiledMatrix:
        if (key := repr(weight)) not in packed:
            packed[key] = matrix.pack(weight, None, _META)
        return packed[key]

    def quantize(kernels: object, old: TiledMatrix, bits: int, group_size: int) -> TiledMatrix:
        return pack(kernels, _codes(old.outputs, old.inputs, bits, group_size, floats=False))

    with (
        patch.object(Projections, "weight", _weight),
        patch.object(TritonKernels, "pack", pack),
        patch.object(TritonKernels, "quantize", quantize),
    ):
        yield


def _results(rng: np.random.Generator, tokens: range, results: Tensor) -> Tensor:
    """The likeliest tokens, where they are asked for, are drawn too."""
    fake = rng.integers(tokens.start, tokens.stop, results.shape).astype(np.float64)
    fake[:, 1 : 1 + len(_RESULT)] = _RESULT
    fake[:, (1 + len(_RESULT) + fake.shape[1]) // 2 :] = -2.0
    return torch.from_numpy(fake)


def _within(likeliest: Callable[[Tensor, int], Tensor]) -> Callable[[Tensor, int], Tensor]:
    """What no kernel has written may not serve as an index."""
    return lambda logits, count: likeliest(logits, count).zero_()


def _weight(projections: Projections, outputs: Outputs, inputs: Cut, expert: object = None) -> Weight:
    name, quantization = outputs[0][0].name.format(0), projections.spec.quantization
    shape = sum(cut.width for _, cut in outputs), inputs.width
    if quantization and not is_ignored(name, quantization) and (scheme := scheme_for(name, quantization)):
        return _codes(*shape, scheme.bits, scheme.group_size, floats=scheme.kind != "int")
    return torch.empty(shape, dtype=getattr(torch, projections.spec.dtype), device=_META)


def _codes(outputs: int, inputs: int, bits: int, group_size: int, floats: bool) -> Weight:
    codes = torch.empty(outputs, inputs, dtype=torch.uint8, device=_META)
    scales = torch.empty(outputs, -(-inputs // group_size), device=_META)
    if floats:
        return Minifloats(codes, scales, scales.new_empty(outputs), bits, group_size)
    return Quantized(codes, scales, codes.new_empty(scales.shape), bits, group_size)
