"""`forerun_kernels.protocol.Kernels` on the C++ extension."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from forerun_kernels.cpu.arguments import activation_fields, address, optional_floats, places, view
from forerun_kernels.cpu.choice import choose_instruction_set
from forerun_kernels.cpu.extension import load_extension
from forerun_kernels.cpu.recurrent import convolve_fields, delta_rule_fields
from forerun_kernels.cpu.sampler import native_row
from forerun_kernels.cpu.shm_buffer import ShmBuffer
from forerun_kernels.cpu.storage import (
    CpuCache,
    CpuExperts,
    CpuMatrix,
    Unpacked,
    cache_format,
    check_experts,
    code_format,
    own_order,
    refining_order,
)
from forerun_kernels.host import HostPlatform, usable_cores
from forerun_kernels.host_kernels import HostKernels
from forerun_kernels.protocol import SILU, Activation, Columns, DeltaInputs, Minifloats, Quantized, Routing, Rows, Runs
from forerun_kernels.sampling import Sampled, SampleRow


@dataclass(frozen=True)
class _Program:
    """Recorded calls. They hold only addresses, so `owners` keeps the memory behind those alive."""

    handle: object
    owners: dict[int, object] = field(default_factory=dict)


class _Recording(threading.local):
    program: _Program | None = None


class CpuKernels(HostKernels):
    """Runs on `threads` threads, by default one for each usable core, in `isa` or as `choice.py` decides.

    Raises ImportError if the extension is not built. Calls from several Python threads take turns.
    """

    device = torch.device("cpu")
    platform = HostPlatform()

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        self._native = load_extension()
        supported = self._native.instruction_sets()
        self.isa: str = choose_instruction_set(supported, CpuKernels) if isa is None else isa
        self.threads = usable_cores() if threads is None else threads
        if self.isa not in supported:
            raise ValueError(f"this processor runs {', '.join(supported)}, but not {isa!r}")
        if self.threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self._backend = self._native.new_backend(self.isa, self.threads)
        self._recording = _Recording()

    @property
    def description(self) -> str:
        return f"cpu ({self.isa}, {self.threads} thread{'s' * (self.threads > 1)})"

    @property
    def arithmetic(self) -> str:
        return self.isa

    def pack(self, weight: Tensor | Quantized | Minifloats, bias: Tensor | None = None) -> CpuMatrix:
        source = Unpacked(weight, bias)
        shape = source.outputs, source.columns
        handle, nbytes = self._native.pack(self._backend, source.addresses, source.format, *shape, source.group_size)
        if not isinstance(weight, Quantized):
            return CpuMatrix(handle, nbytes, self.isa, *shape, source.format, source.group_size)
        order = own_order(weight)
        nbytes += 0 if order is None else order.nbytes
        return CpuMatrix(
            handle, nbytes, self.isa, source.outputs, weight.inputs, source.format, source.group_size, order
        )

    def quantize(self, matrix: CpuMatrix, bits: int, group_size: int, columns: Columns | None = None) -> CpuMatrix:
        if matrix.quantized and (matrix.format != code_format(8, matrix.group_size) or matrix.order is not None):
            raise ValueError("the matrix is quantized already")
        codes, order = code_format(bits, group_size), columns and refining_order(columns, matrix.inputs, group_size)
        width = matrix.inputs if order is None else len(order)
        importance = optional_floats("importance", columns and columns.importance, width)
        source = self._handle(matrix), 0 if order is None else order.data_ptr(), importance
        handle, nbytes = self._native.quantize(self._backend, *source, codes, width, group_size)
        nbytes += 0 if order is None else order.nbytes
        return CpuMatrix(handle, nbytes, self.isa, matrix.outputs, matrix.inputs, codes, group_size, order)

    def group_experts(self, gate_ups: Sequence[CpuMatrix], downs: Sequence[CpuMatrix]) -> CpuExperts:
        check_experts(gate_ups, downs)
        handle = self._native.group_experts(tuple(map(self._handle, gate_ups)), tuple(map(self._handle, downs)))
        return CpuExperts(handle, self.isa, tuple(gate_ups), tuple(downs))

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> CpuCache:
        shape = blocks, block_size, kv_heads, head_dim
        if min(shape) < 1 or head_dim % 2 or blocks * block_size >= 2**31 or kv_heads * head_dim >= 2**24:
            raise ValueError(f"a cache cannot have {blocks} blocks of {block_size}, for {kv_heads} heads of {head_dim}")
        handle = self._native.new_cache(self._backend, cache_format(dtype), *shape)
        return CpuCache(handle, self.isa, kv_heads * head_dim, head_dim)

    def embed(self, table: CpuMatrix, tokens: Tensor, out: Tensor) -> None:
        if table.order is not None:
            raise ValueError("a table's columns cannot have an order")
        if table.minifloats:
            raise ValueError("a table cannot be of minifloats")
        result = view("out", out, width=table.inputs)
        fields = self._handle(table), address("tokens", tokens, torch.int32, result[1]), result
        self._call(self._native.record_embed, fields, table, tokens, out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        _, rows, width, _ = source = view("x", x)
        fields = source, address("weight", weight, torch.float32, width), width, eps, view("out", out, rows, width)
        self._call(self._native.record_rms_norm, fields, x, weight, out)

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        _, _, width, _ = in_place = view("x", x)
        head_dim = weight.numel()
        if head_dim == 0 or width % head_dim:
            raise ValueError(f"rows of {width} are not whole heads of {head_dim}")
        fields = in_place, address("weight", weight, torch.float32, head_dim), head_dim, eps, in_place
        self._call(self._native.record_rms_norm, fields, x, weight)

    def linear(self, x: Tensor, matrix: CpuMatrix, out: Tensor, add: bool = False) -> None:
        source = view("x", x, width=matrix.inputs)
        order = 0 if matrix.order is None else matrix.order.data_ptr()
        fields = source, order, self._handle(matrix), view("out", out, source[1], matrix.outputs), add
        self._call(self._native.record_linear, fields, x, matrix, out)

    def rotate(self, x: Tensor, positions: Tensor, cos_sin: Tensor, head_dim: int = 0) -> None:
        _, rows, width, _ = in_place = view("x", x)
        _, _, turned, _ = angles = view("cos_sin", cos_sin)
        head_dim = head_dim or turned
        if not 0 < turned <= head_dim or turned % 2:
            raise ValueError(f"cannot turn {turned} columns in pairs, in heads of {head_dim}")
        if width % head_dim:
            raise ValueError(f"rows of {width} are not whole heads of {head_dim}")
        fields = in_place, address("positions", positions, torch.int32, rows), angles, head_dim
        self._call(self._native.record_rotate, fields, x, positions, cos_sin)

    def store(self, keys: Tensor, values: Tensor, cache: CpuCache, rows: Rows) -> None:
        _, count, width, _ = source = view("keys", keys, width=cache.width)
        fields = source, view("values", values, count, width), self._handle(cache), places(rows, count)
        self._call(self._native.record_store, fields, keys, values, cache, rows)

    def move(self, cache: CpuCache, sources: Tensor, targets: Tensor) -> None:
        count = sources.numel()
        slots = address("sources", sources, torch.int32, count), address("targets", targets, torch.int32, count)
        self._call(self._native.record_move, (self._handle(cache), *slots, count), cache, sources, targets)

    def attend(
        self,
        queries: Tensor,
        cache: CpuCache,
        rows: Rows,
        out: Tensor,
        window: int = 0,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        _, count, width, _ = source = view("queries", queries)
        if width == 0 or width % cache.width:
            raise ValueError(f"queries of {width} are not whole groups of the cache's {cache.width}")
        if window < 0:
            raise ValueError(f"window must be at least 0, not {window}")
        softmax = window, scale or 0.0, optional_floats("sinks", sinks, width // cache.head_dim)
        fields = source, self._handle(cache), places(rows, count), view("out", out, count, width), *softmax
        self._call(self._native.record_attend, fields, queries, cache, rows, out, sinks)

    def glu(self, gate: Tensor, up: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        _, rows, width, _ = result = view("out", out)
        gates = view("gate", gate, rows, 1 if gate.shape[1:] == (1,) else width)
        fields = gates, view("up", up, rows, width), result, activation_fields(activation)
        self._call(self._native.record_glu, fields, gate, up, out)

    def mix_experts(
        self, x: Tensor, logits: Tensor, routing: Routing, experts: object, activation: Activation, out: Tensor
    ) -> None:
        if not isinstance(experts, CpuExperts):
            raise ValueError(f"experts must come from group_experts, and not be a {type(experts).__name__}")
        count = len(experts.downs)
        if not 1 <= routing.top_k <= count:
            raise ValueError(f"top_k must be from 1 to {count}, not {routing.top_k}")
        _, rows, hidden, _ = source = view("x", x, width=experts.downs[0].outputs)
        rule = routing.top_k, routing.renormalize, optional_floats("scales", routing.scales, count)
        inputs = source, view("logits", logits, rows, count), rule, self._handle(experts)
        fields = *inputs, activation_fields(activation), view("out", out, rows, hidden)
        self._call(self._native.record_mix_experts, fields, x, logits, routing, experts, out)

    def convolve(self, x: Tensor, weight: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
        fields = convolve_fields(x, weight, states, runs, out)
        self._call(self._native.record_convolve, fields, x, weight, states, runs, out)

    def delta_rule(self, x: DeltaInputs, states: Tensor, runs: Runs, out: Tensor | None) -> None:
        self._call(self._native.record_delta_rule, delta_rule_fields(x, states, runs, out), x, states, runs, out)

    def scale(self, x: Tensor, factor: float, out: Tensor, add: bool = False) -> None:
        _, rows, width, _ = source = view("x", x)
        self._call(self._native.record_scale, (source, factor, view("out", out, rows, width), add), x, out)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        if not cap > 0:
            raise ValueError(f"cap must be positive, not {cap}")
        self._call(self._native.record_soft_cap, (view("x", x), cap), x)

    def take_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        _, rows, width, _ = result = view("out", out)
        fields = view("x", x, width=width), address("index", index, torch.int32, rows), result
        self._call(self._native.record_take_rows, fields, x, index, out)

    def put_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        _, rows, width, _ = source = view("x", x)
        fields = source, address("index", index, torch.int32, rows), view("out", out, width=width)
        self._call(self._native.record_put_rows, fields, x, index, out)

    def add_up(self, shm: ShmBuffer, partial: Tensor, total: Tensor) -> None:
        """total += each rank's `partial`, in rank order. Raises RuntimeError past the shared buffer's deadline."""
        _, rows, width, _ = result = view("total", total)
        fields = shm.fields(), view("partial", partial, rows, width), result
        self._call(self._native.record_add_up, fields, shm, partial, total)

    def gather(self, shm: ShmBuffer, part: Tensor, whole: Tensor, column: int) -> None:
        """Each rank's `part` becomes the columns of rank 0's `whole` that start at that rank's `column`."""
        _, rows, width, _ = source = view("part", part)
        result = view("whole", whole, rows)
        if not 0 <= column <= result[2] - width:
            raise ValueError(f"{width} columns from {column} on do not lie within {result[2]}")
        self._call(self._native.record_gather, (shm.fields(), source, result, column), shm, part, whole)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        program = self._recording.program = _Program(self._native.new_program())
        try:
            launch()
        finally:
            self._recording.program = None
        return lambda: self._native.run(self._backend, program.handle)

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> list[Sampled]:
        _, _, width, _ = source = view("logits", logits, len(rows))
        results = self._native.sample(self._backend, source, *(native_row(row, width) for row in rows))
        return [Sampled(*result) for result in results]

    def read_bandwidth(self, mebibytes: int = 1024) -> float:
        """Bytes a second at which these threads can read a buffer of this size: the ceiling for decoding."""
        if mebibytes < 1:
            raise ValueError(f"mebibytes must be at least 1, not {mebibytes}")
        return self._native.read_bandwidth(self._backend, mebibytes << 20)

    def _handle(self, stored: CpuMatrix | CpuExperts | CpuCache) -> object:
        if stored.isa != self.isa:
            raise ValueError(f"memory laid out for {stored.isa} cannot be read by {self.isa}")
        return stored.handle

    def _call(self, record: Callable[[object, object], None], fields: tuple[object, ...], *owners: object) -> None:
        """Run an operation, or add it to the capture. `fields` are those of its struct in csrc/operations.h."""
        if (program := self._recording.program) is not None:
            record(program.handle, fields)
            # Storages and not their many views, which would make each garbage collection take several steps' time.
            kept = (each.untyped_storage() if isinstance(each, Tensor) else each for each in owners)
            program.owners.update((id(each), each) for each in kept)
        else:
            handle = self._native.new_program()
            record(handle, fields)
            self._native.run(self._backend, handle)
