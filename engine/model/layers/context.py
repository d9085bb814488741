"""What a layer sees of the pass that it runs in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from engine.checkpoint.layers import Rope
from engine.model.inputs import PASS_ROWS, Batch
from engine.model.loader import Rounding
from engine.model.rotary import rotary_table
from engine.model.shard import Group
from forerun_kernels.protocol import Kernels, Matrix


class Stage(NamedTuple):
    run: Callable[[], None]
    capturable: bool = True


@dataclass
class Workspace:
    """What all of a model's passes share. Each buffer is made at its first use, and its address never changes."""

    kernels: Kernels[Any, Any]
    caches: Sequence[Any]  # by layer
    group: Group | None  # None for a single rank
    eps: float
    max_model_len: int
    rows: int = PASS_ROWS
    _buffers: dict[tuple[str, int, torch.dtype], Tensor] = field(default_factory=dict)
    _tables: dict[Rope, Tensor] = field(default_factory=dict)

    def buffer(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if (key := (name, width, dtype)) not in self._buffers:
            self._buffers[key] = torch.empty(self.rows, width, dtype=dtype, device=self.kernels.device)
        return self._buffers[key]

    def zeros(self, width: int) -> Tensor:
        if ("zeros", width, torch.float32) not in self._buffers:
            self.buffer("zeros", width).zero_()
        return self.buffer("zeros", width)

    def cos_sin(self, rope: Rope) -> Tensor:
        if rope not in self._tables:
            table = rotary_table(rope.frequencies, self.max_model_len, rope.scale)
            self._tables[rope] = table.to(self.kernels.device)
        return self._tables[rope]


class Context(NamedTuple):
    workspace: Workspace
    batch: Batch
    stream: Tensor  # the residual stream, [rows, hidden]
    layer: int = 0

    @property
    def kernels(self) -> Kernels[Any, Any]:
        return self.workspace.kernels

    @property
    def cache(self) -> Any:
        return self.workspace.caches[self.layer]

    def buffer(self, name: str, width: int) -> Tensor:
        """[rows, width], which holds whatever was last written under this name."""
        return self.workspace.buffer(name, width)[: len(self.stream)]

    def input_buffer(self, name: str, *readers: Matrix) -> Tensor:
        """The same, for what only these matrices' products read. It has the type that they would round it to."""
        dtypes = {self.kernels.input_dtype(matrix) for matrix in readers}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        return self.workspace.buffer(name, readers[0].inputs, dtype)[: len(self.stream)]

    def norm(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self.kernels.rms_norm(x, weight, self.workspace.eps, out)

    def norm_heads(self, x: Tensor, weight: Tensor | None) -> None:
        if weight is not None:
            self.kernels.norm_heads(x, weight, self.workspace.eps)


class Body(Protocol):
    @property
    def sharded(self) -> bool:
        """Whether its result is the sum of the ranks' results. If not, each rank computes it all."""

    @property
    def readers(self) -> tuple[Matrix, ...]:
        """The matrices that multiply its `x`, which nothing else reads."""

    def rounded(self, rounding: Rounding, kernels: Kernels[Any, Any]) -> Self: ...

    def run(self, context: Context, x: Tensor, out: Tensor, add: bool) -> None:
        """out [rows, hidden] = this rank's result for x [rows, hidden], or += with `add`."""
