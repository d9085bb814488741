"""The protocol, served by Triton kernels and CUDA graphs."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from forerun_kernels.cuda import CudaPlatform
from forerun_kernels.gpu import activations, attention, cache, experts, matrix, products, recurrent, rowwise, sampler
from forerun_kernels.gpu.arithmetic import INTERPRETED
from forerun_kernels.gpu.cache import PagedCache
from forerun_kernels.gpu.matrix import TiledMatrix
from forerun_kernels.host import HostPlatform
from forerun_kernels.protocol import KernelsUnavailable, Minifloats, Quantized

_OLDEST_CAPABILITY = 8, 0


class TritonKernels:
    """`forerun_kernels.protocol.Kernels`. Only `sample` and `capture` wait for the device."""

    quantize = staticmethod(matrix.rounded)
    group_experts = staticmethod(experts.group_experts)
    embed = staticmethod(products.embed)
    rms_norm = staticmethod(rowwise.rms_norm)
    norm_heads = staticmethod(rowwise.norm_heads)
    linear = staticmethod(products.linear)
    rotate = staticmethod(rowwise.rotate)
    store = staticmethod(cache.store)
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
    sample = staticmethod(sampler.sample)

    def __init__(self, graphs: bool = True) -> None:
        self.device = torch.device("cpu") if INTERPRETED else _gpu()
        self.platform = HostPlatform() if INTERPRETED else CudaPlatform()
        self._graphs = graphs and not INTERPRETED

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
        return record_graph(launch) if self._graphs else launch


def record_graph(launch: Callable[[], object]) -> Callable[[], None]:
    """What `launch` allocates comes from a pool that lives as long as the graph."""
    launch()  # compiles and loads its kernels, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    collecting = gc.isenabled()
    gc.disable()  # nor does it allow another graph to be freed
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            launch()
    finally:
        if collecting:
            gc.enable()
    return graph.replay


def _gpu() -> torch.device:
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise KernelsUnavailable(
            f"The Triton kernels need an NVIDIA GPU, and torch {torch.__version__} sees none; "
            "install a CUDA build of torch on a machine with one, or use --kernels cpu."
        )
    if (capability := torch.cuda.get_device_capability()) < _OLDEST_CAPABILITY:
        raise KernelsUnavailable(
            f"The Triton kernels need compute capability 8.0 or later, and the {torch.cuda.get_device_name()} "
            f"has {capability[0]}.{capability[1]}; use --kernels cpu."
        )
    return torch.device("cuda", torch.cuda.current_device())
