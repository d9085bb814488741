"""The protocol, served by Triton kernels and CUDA graphs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forerun_kernels.cuda import CudaPlatform, current_gpu
from forerun_kernels.gpu import activations, attention, cache, experts, matrix, products, recurrent, rowwise, sampler
from forerun_kernels.gpu.arithmetic import INTERPRETED
from forerun_kernels.gpu.cache import PagedCache
from forerun_kernels.gpu.graphs import Graphs
from forerun_kernels.gpu.matrix import TiledMatrix
from forerun_kernels.gpu.resident import Resident
from forerun_kernels.host import HostPlatform
from forerun_kernels.protocol import Minifloats, Quantized
from forerun_kernels.sampling import Draw, Sampled, SampleRow


class _InterpreterPlatform(HostPlatform):
    asynchronous = True  # so that the engine takes the paths that it takes on a GPU


class TritonKernels:
    """`forerun_kernels.protocol.Kernels`. Only `sample` and `capture` wait for the device."""

    quantize = staticmethod(matrix.rounded)
    group_experts = staticmethod(experts.group_experts)
    embed = staticmethod(products.embed)
    rms_norm = staticmethod(rowwise.rms_norm)
    norm_heads = staticmethod(rowwise.norm_heads)
    input_dtype = staticmethod(products.input_dtype)
    linear = staticmethod(products.linear)
    rotate = staticmethod(rowwise.rotate)
    store = staticmethod(cache.store)
    rotate_and_store = staticmethod(cache.rotate_and_store)
    move = staticmethod(cache.move)
    attend = staticmethod(attention.attend)
    glu = staticmethod(activations.glu)
    mix_experts = staticmethod(experts.mix_experts)
    convolve = staticmethod(recurrent.convolve)
    delta_rule = staticmethod(recurrent.delta_rule)
    scale = staticmethod(rowwise.scale)
    soft_cap = staticmethod(activations.soft_cap)
    take_rows = staticmethod(rowwise.take_rows)
    put_rows = staticmethod(rowwise.put_rows)

    def __init__(self, graphs: bool = True) -> None:
        self.device = torch.device("cpu") if INTERPRETED else current_gpu()
        self.platform = _InterpreterPlatform() if INTERPRETED else CudaPlatform()
        self._graphs = Graphs() if graphs and not INTERPRETED else None
        self._resident = Resident(self.device)

    @property
    def description(self) -> str:
        if INTERPRETED:
            return "triton (interpreted on the CPU: slow, for tests)"
        return f"triton ({torch.cuda.get_device_name(self.device)}, CUDA graphs {'on' if self._graphs else 'off'})"

    @property
    def arithmetic(self) -> str:
        return "Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name(self.device)

    def pack(self, weight: Tensor | Quantized | Minifloats, bias: Tensor | None = None) -> TiledMatrix:
        return matrix.pack(weight, bias, self.device)

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> PagedCache:
        return cache.new_cache((blocks, block_size, kv_heads, head_dim), dtype, self.device)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return self._graphs.record(launch) if self._graphs else launch

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> list[Sampled]:
        if not rows:
            return []
        draw = self.draw(logits, rows)
        self.platform.synchronize()
        return draw.read()

    def draw(self, logits: Tensor, rows: Sequence[SampleRow]) -> Draw:
        return sampler.draw(logits, rows, self._resident)
