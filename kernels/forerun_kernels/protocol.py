"""What a back end provides.

Every kernel is batch-invariant: the bits of an output row depend on that row's inputs alone, never on the
other rows, their number, the row's place among them, the block size or the number of threads.

Activations are float32 matrices on `Kernels.device`. Their rows may be strided (a column slice of a wider
buffer); their columns are contiguous. Kernels write into buffers that the caller owns, so that a whole
forward pass can be captured once and replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from forerun_kernels.sampling import Sampled, SampleRow


class KernelsUnavailable(Exception):
    """The back end cannot run here. The message is one plain sentence that says what to do."""


@dataclass(frozen=True)
class Quantized:
    """A weight matrix as `(codes - zeros) * scales`, with a scale and a zero point per group of columns.

    codes: uint8 [outputs, columns], each below `2 ** bits`.
    scales: float16 [outputs, ceil(columns / group_size)].
    zeros: uint8, shaped like `scales`.
    order: int32 [columns], the input that each column multiplies, if they differ. It names every input, and names
        one again for each column of zero weights that fills up a group.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    bits: int  # 4 or 8
    group_size: int  # a multiple of 32
    order: Tensor | None = None

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] if self.order is None else int(self.order.max()) + 1


class Matrix(Protocol):
    """A weight matrix and its bias, in a back end's own layout."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


class Rows(NamedTuple):
    """Where each row of a flat batch stands. A sequence's rows are adjacent, at consecutive positions.

    positions: int32 [rows].
    sequences: int32 [rows], each an index into `block_tables`.
    block_tables: int32 [sequences, blocks], contiguous. Position p lies in block `table[p // block_size]`.
    """

    positions: Tensor
    sequences: Tensor
    block_tables: Tensor


class MemoryUsage(NamedTuple):
    """Of a device, in bytes."""

    total: int
    available: int  # free before anything was loaded
    taken: int


class MemoryProfiler(Protocol):
    def measure(self, available: int, rehearse: Callable[[], object]) -> MemoryUsage:
        """The peak while `rehearse` runs the largest step. It returns what must stay allocated between steps."""

    def current_usage(self) -> MemoryUsage: ...


class Platform(Protocol):
    """What the engine must know of the device that a back end computes on."""

    @property
    def buckets(self) -> tuple[int, ...]:
        """The numbers of rows that small passes are padded to, where a capture is too dear to make for every number."""

    @property
    def spare_blocks(self) -> int:
        """Blocks after a KV cache's last, which take what padding rows write."""

    @property
    def collectives(self) -> str:
        """The library of torch.distributed that joins such devices."""

    @property
    def memory_profiler(self) -> MemoryProfiler | None:
        """For memory that the KV cache may fill. None where it is shared with the rest of the machine."""

    def synchronize(self) -> None:
        """Wait for the kernels that were launched."""

    def free_bytes(self) -> int: ...


M = TypeVar("M", bound=Matrix)
C = TypeVar("C")


class Kernels(Protocol[M, C]):
    """A back end, with its own type of packed matrix `M` and of one layer's KV cache `C`."""

    @property
    def device(self) -> torch.device: ...

    @property
    def platform(self) -> Platform: ...

    @property
    def description(self) -> str:
        """For the start-up log, such as `cpu (avx512_bf16, 2 threads)`."""

    @property
    def arithmetic(self) -> str:
        """Names the instruction set or the device. Back ends that agree in this round in the same way."""

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> M:
        """Copy weight [outputs, inputs] (bfloat16, float16, float32 or quantized) and bias [outputs].

        A back end may round bfloat16 to 16-bit fixed point.
        """

    def quantize(self, matrix: M, bits: int, group_size: int) -> M:
        """Round an unquantized matrix to a copy in the format of `Quantized`, with the same bias."""

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> C:
        """One layer's keys and values. Slots start as garbage, NaNs included."""

    def embed(self, table: M, tokens: Tensor, out: Tensor) -> None:
        """out [rows, inputs] = the rows of `table` at tokens (int32 [rows]).

        A tied head is its own table. A table has no `Quantized.order`.
        """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """x, out: [rows, width]. weight: float32 [width]."""

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        """`rms_norm` in place, on each head of x [rows, heads * head_dim]. weight: float32 [head_dim]."""

    def linear(self, x: Tensor, matrix: M, out: Tensor, add: bool = False) -> None:
        """out [rows, outputs] = x [rows, inputs] @ matrix.T + bias, or += with `add`.

        A back end may first round x: to the matrix's dtype, for a bfloat16 matrix to 16-bit fixed point, or for a
        quantized one to bfloat16 or 8 bits a group.
        """

    def rotate(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        """Rotary embedding in place, pairing each head's two halves.

        x: [rows, heads * head_dim]. positions: int32 [rows].
        cos_sin: float32 [max positions, head_dim], cosines in the first half and sines in the second.
        """

    def store(self, keys: Tensor, values: Tensor, cache: C, rows: Rows) -> None:
        """Round keys and values [rows, kv_heads * head_dim] to the cache's dtype, into their rows' slots."""

    def attend(self, queries: Tensor, cache: C, rows: Rows, out: Tensor, window: int = 0) -> None:
        """Causal attention, scaled by `head_dim ** -0.5`, over the cache up to each row's own position.

        queries, out: [rows, heads * head_dim]. A row sees its last `window` positions, its own included, or with 0
        all of them. No other slot reaches its result.
        A back end may round the queries and the softmax's weights to the cache's dtype.
        """

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        """out [rows, width] = silu(gate) * up, where gate_up is [rows, 2 * width], gates first."""

    def take_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        """out [n, width] = x[index], for index int32 [n]."""

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Return a cheaper equivalent of `launch`, which calls only the kernels from `embed` to `take_rows`.

        Each call of the result works on what the same buffers hold by then. Capturing may or may not run
        the kernels, so `launch` must be safe to repeat.
        """

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> list[Sampled]:
        """Choose a token for each row of logits [rows, vocab], as `sampling.py` defines. Keeps `logits`."""
