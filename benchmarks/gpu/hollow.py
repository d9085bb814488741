"""The Triton back end with no device: the host does all its work, and no kernel runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

from engine.checkpoint.formats.targets import is_ignored, scheme_for
from engine.checkpoint.projections import Cut, Outputs, Projections, Weight
from engine.ranks.peers import Peers
from forerun_kernels.cuda import CudaPlatform
from forerun_kernels.gpu import TritonKernels, backend, matrix, sampler
from forerun_kernels.gpu.matrix import TiledMatrix
from forerun_kernels.protocol import Minifloats, Quantized

_META = torch.device("meta")
_RESULT = 7.0, 1.0, 0.0, 0.0, 0.1  # the sampler's: a token that leads clearly
_FREE_BYTES = 64 << 30


class Twins(Peers):
    """Rank 0, whose followers agree with it in everything."""

    def exchange(self, value: Any, patient: bool = True) -> list[Any]:
        return [value] * self.size


class _Platform(CudaPlatform):
    needs_self_test = False
    memory_profiler: Any = None

    def free_bytes(self) -> int:
        return _FREE_BYTES


@contextlib.contextmanager
def hollow(device: torch.device, launch: Callable[..., None], wait: Callable[[], None]) -> Iterator[None]:
    """Workers that start within it compute on `device`. `launch` stands for Triton's `JITFunction.run`."""
    with (
        patch.object(JITFunction, "run", lambda *arguments, **options: launch(*arguments, **options)),
        patch.object(backend, "current_gpu", lambda: device),
        patch.object(backend, "CudaPlatform", _Platform),
        patch.object(torch.cuda, "get_device_name", lambda _: "no device"),
        patch.object(torch.cuda, "synchronize", wait),
        patch.object(sampler, "download", _results),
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


def _results(results: Tensor) -> Tensor:
    fake = torch.zeros(results.shape, dtype=torch.float64)
    fake.numpy()[:, : len(_RESULT)] = _RESULT
    return fake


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
