"""What a back end provides.

Every kernel is batch-invariant: the bits of an output row depend on that row's inputs alone, never on the
other rows, their number, the row's place among them, the block size or the number of threads.

Activations are float32 matrices on `Kernels.device`. Their rows may be strided (a column slice of a wider
buffer); their columns are contiguous. The one exception is `Kernels.input_dtype`. Kernels write into buffers that
the caller owns, so that a whole forward pass can be captured once and replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from forerun_kernels.sampling import Draw, Sampled, SampleRow

MAX_DETOUR = 32
"""The most nodes on one path of a tree whose places differ from their positions."""
MAX_MOVES = 128


class KernelsUnavailable(Exception):
    """The back end cannot run here. The message is one plain sentence that says what to do."""


@dataclass(frozen=True)
class Quantized:
    """A weight matrix as `(codes - zeros) * scales`, with a scale and a zero point per group of columns.

    codes: uint8 [outputs, columns], each below `2 ** bits`.
    scales: float16 [outputs, ceil(columns / group_size)].
    zeros: uint8, shaped like `scales`.
    order: int32 [columns], the input that each column multiplies, if they differ. It names every input, and may name
        one again: for a column of zero weights that fills up a group, or for one that refines an earlier column.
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


@dataclass(frozen=True)
class Minifloats:
    """A weight matrix as `value(codes) * scales * row_scales`, with a scale per group of inputs.

    codes: uint8 [outputs, inputs], each the bits of a finite float: E4M3 (`torch.float8_e4m3fn`) or E2M1.
    scales: [outputs, ceil(inputs / group_size)]; float32 with 8 bits, and bfloat16 with 4.
    row_scales: float32 [outputs].
    """

    codes: Tensor
    scales: Tensor
    row_scales: Tensor
    bits: int  # 8 for E4M3, or 4 for E2M1
    group_size: int  # a multiple of 32 with 8 bits, and 16 or 32 with 4


class Columns(NamedTuple):
    """How `quantize` should lay out and weigh a matrix's columns. The tensors are on the CPU.

    importance: float32 [columns], positive: what a squared error in each column costs.
    order: int32 [columns]. It names every input once, which must fill whole groups, and then some of them once more.
        An input's second column holds what the rounding of its first has left over, so it has twice the bits.
    """

    importance: Tensor
    order: Tensor | None = None


class Matrix(Protocol):
    """A weight matrix and its bias, in a back end's own layout."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


class Rows(NamedTuple):
    """Where each row of a flat batch stands. A sequence's rows are adjacent, at consecutive places.

    A place counts along a block table: place p lies in block `table[p // block_size]`. Each position that a row sees,
    its own included, is at the place of the same number, but for the last few of a tree's node: its detour.

    positions: int32 [rows].
    sequences: int32 [rows], each an index into `block_tables`.
    block_tables: int32 [sequences, blocks], contiguous.
    detours: int32 [rows, 1 + MAX_DETOUR], contiguous: a length, and then the places of that many last positions. They
        rise, and none is before its position. None means that every length is 0.
    """

    positions: Tensor
    sequences: Tensor
    block_tables: Tensor
    detours: Tensor | None = None


class Runs(NamedTuple):
    """Which rows continue which recurrent states. States lie in numbered slots.

    table: int32 [runs, 3], contiguous: a run's first row, its number of rows, and the slot of the state that it starts
        from, or -1 to start from zeros. A run may be empty. No row is in two, and one in none is left alone.
    saves: int32 [rows, 2], contiguous: slots that get the state as it is after this row, or -1.
    skips: int32 [rows]: how many rows lie between a row and its parent, whose state it continues, or -1 to leave the
        row out of its run. The row before a run stands for the state that it starts from. A parent is not left out,
        and no row between it and its child saves. None means all zeros, so that each run is a chain.

    A run saves to each slot at most once. That may be the slot that it started from, but never one that another run
    reads or writes. Cutting a run in two at a save changes no bit.
    """

    table: Tensor
    saves: Tensor
    skips: Tensor | None = None


class Activation(NamedTuple):
    """How a gate `g` multiplies a value `u`.

    silu: g * sigmoid(g) * u.
    gelu: g * sigmoid(2 * sqrt(2 / pi) * (g + 0.044715 * g ** 3)) * u, which is the tanh approximation.
    sigmoid: sigmoid(g) * u.
    clamped: g * sigmoid(alpha * g) * (u + 1), once g is cut to at most `limit`, and u to within ±`limit`.
    """

    kind: Literal["silu", "gelu", "sigmoid", "clamped"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0


SILU = Activation()


class Routing(NamedTuple):
    """A row goes to the `top_k` experts with the largest router logits. Ties go to the lower expert.

    Their weights are a softmax over those `top_k` logits if `renormalize`, and else over all the logits.
    scales: float32 [experts], which multiply the weights afterwards.
    """

    top_k: int
    renormalize: bool = True
    scales: Tensor | None = None


class DeltaInputs(NamedTuple):
    """A key head serves `value_heads / key_heads` adjacent value heads.

    queries, keys: [rows, key_heads * key_dim]. values: [rows, value_heads * value_dim].
    decays, strengths: [rows, value_heads], as projected.
    rates, decay_bias: float32 [value_heads].
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    decays: Tensor
    strengths: Tensor
    rates: Tensor
    decay_bias: Tensor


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
    def pass_rows(self) -> int:
        """The most rows in a pass, which bounds the activations' memory."""

    @property
    def asynchronous(self) -> bool:
        """Whether kernels run behind the host, so that every wait for a result leaves the device idle."""

    @property
    def spare_blocks(self) -> int:
        """Blocks after a KV cache's last, which take what padding rows write."""

    @property
    def collectives(self) -> str:
        """The library of torch.distributed that joins such devices."""

    @property
    def captures_torch(self) -> bool:
        """Whether `Kernels.capture` also records torch's own operations on the device."""

    @property
    def needs_self_test(self) -> bool:
        """Whether the engine must test the device before it serves. The CPU's kernels test themselves."""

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

    def pack(self, weight: Tensor | Quantized | Minifloats, bias: Tensor | None = None) -> M:
        """Copy weight [outputs, inputs] (bfloat16, float16, float32 or quantized) and bias [outputs].

        A back end may round bfloat16 to 16-bit fixed point. In a product it may round a group's scale to bfloat16, and
        then each scaled weight.
        """

    def quantize(self, matrix: M, bits: int, group_size: int, columns: Columns | None = None) -> M:
        """Round a matrix of floats, or of 8-bit codes with no order, to a copy in the format of `Quantized`.

        The bias stays. The result does not depend on the number of threads.
        """

    def group_experts(self, gate_ups: Sequence[M], downs: Sequence[M]) -> object:
        """What `mix_experts` takes. It refers to the matrices, and copies no weights.

        Expert e is gate_ups[e] [2 * width, hidden], gates first, and downs[e] [hidden, width]. The matrices of each
        list agree in shape, format, group size and having a bias. None has a `Quantized.order`.
        """

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> C:
        """One layer's keys and values. Slots start as garbage, NaNs included.

        dtype: that of a float matrix, or `torch.float8_e4m3fn`, in which finite values stop at ±448 and others are NaN.
        """

    def embed(self, table: M, tokens: Tensor, out: Tensor) -> None:
        """out [rows, inputs] = the rows of `table` at tokens (int32 [rows]).

        A tied head is its own table. A table has no `Quantized.order`, and is not of `Minifloats`.
        """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """x, out: [rows, width]. weight: float32 [width]."""

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        """`rms_norm` in place, on each head of x [rows, heads * head_dim]. weight: float32 [head_dim]."""

    def input_dtype(self, matrix: M) -> torch.dtype:
        """float32, or what `linear` would first round x to for this matrix.

        A contiguous x may have that type already, and so may the `out` of `rms_norm`, `attend` and `glu`.
        """

    def linear(self, x: Tensor, matrix: M, out: Tensor, add: bool = False) -> None:
        """out [rows, outputs] = x [rows, inputs] @ matrix.T + bias, or += with `add`.

        A back end may first round x: to the matrix's dtype, for a bfloat16 matrix to 16-bit fixed point, or for a
        quantized one to bfloat16 or to 7 or more bits a group. For `Minifloats` it may do any of these.
        """

    def rotate(self, x: Tensor, positions: Tensor, cos_sin: Tensor, head_dim: int = 0) -> None:
        """Rotary embedding in place, on each head's first `turned` columns, whose two halves it pairs.

        x: [rows, heads * head_dim], where a `head_dim` of 0 means `turned`. positions: int32 [rows].
        cos_sin: float32 [max positions, turned], cosines in the first half and sines in the second.
        """

    def store(self, keys: Tensor, values: Tensor, cache: C, rows: Rows) -> None:
        """Round keys and values [rows, kv_heads * head_dim] to the cache's dtype, into their rows' own places."""

    def rotate_and_store(self, heads: Tensor, values: Tensor, cos_sin: Tensor, cache: C, rows: Rows) -> None:
        """`rotate` and then `store`. heads: queries, and then keys, which may or may not change."""

    def move(self, cache: C, sources: Tensor, targets: Tensor) -> None:
        """Copy the keys and values in slots `sources` to slots `targets`, a slot being `block * block_size + offset`.

        sources, targets: int32 [n], where n is at most `MAX_MOVES`, filled up with -1. No target is named twice or is a
        later source.
        """

    def attend(
        self,
        queries: Tensor,
        cache: C,
        rows: Rows,
        out: Tensor,
        window: int = 0,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """Causal attention, scaled by `head_dim ** -0.5` by default, over the cache up to each row's own position.

        queries, out: [rows, heads * head_dim]. A row sees its last `window` positions, its own included, or with 0
        all of them. No other slot reaches its result, whose bits do not depend on the places of those positions.
        A head has at most 512 columns.
        sinks: float32 [heads], for each head one more score in the softmax, which is not scaled and has no value.
        A back end may round the queries and the softmax's weights to the cache's dtype, or for FP8 to bfloat16.
        """

    def glu(self, gate: Tensor, up: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        """out [rows, width] = `activation` of gate [rows, width or 1] and up [rows, width]. `out` may be `up`."""

    def mix_experts(
        self, x: Tensor, logits: Tensor, routing: Routing, experts: object, activation: Activation, out: Tensor
    ) -> None:
        """out [rows, hidden] = the weighted sum of each row's experts, each a `linear`, a `glu` and a `linear`.

        x: [rows, hidden], which is not `out`. logits: [rows, experts].
        No row is dropped, and a row's experts are added in an order that its own logits decide. A row whose logits are
        not finite still goes to `top_k` experts that exist.
        """

    def convolve(self, x: Tensor, weight: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
        """out [rows, width] = silu of a causal convolution of each column of x, which is not `out`, along each run.

        weight: float32 [taps, width], whose last tap multiplies the row itself. There are 2 to 8 taps.
        states: float32 [slots, taps - 1, width], contiguous: the latest rows of x, oldest first.
        """

    def delta_rule(self, x: DeltaInputs, states: Tensor, runs: Runs, out: Tensor | None) -> None:
        """The gated delta rule, row by row along each run, in float32. For each value head, with its state S:

            q, k = its key head's, each divided by sqrt(its squared length + 1e-6)
            S *= exp(-rate * softplus(decay + decay_bias))
            S += outer(k, (value - k @ S) * sigmoid(strength))
            out = q @ S / sqrt(key_dim)

        states: float32 [slots, value_heads, key_dim, value_dim], contiguous. Neither dimension is above 256.
        out: shaped like the values, or None to advance the states alone, to the same bits.
        """

    def scale(self, x: Tensor, factor: float, out: Tensor, add: bool = False) -> None:
        """out [rows, width] = x * factor, or += with `add`. `out` may be `x`."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap), in place."""

    def take_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        """out [n, width] = x[index], for index int32 [n]."""

    def put_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        """out[index] = x [n, width], for index int32 [n], but for the rows whose index is -1. No row is named twice."""

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Return a cheaper equivalent of `launch`, which calls only the kernels from `embed` to `put_rows`.

        Each call of the result works on what the same buffers hold by then. Capturing may or may not run
        the kernels, so `launch` must be safe to repeat.
        """

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> list[Sampled]:
        """Choose a token for each row of logits [rows, vocab], as `sampling.py` defines. Keeps `logits`."""

    def draw(self, logits: Tensor, rows: Sequence[SampleRow]) -> Draw:
        """`sample` for one row or more, without waiting for the device."""
