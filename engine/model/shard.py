"""Which part of a model each rank holds, and how the ranks join their results."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from engine.checkpoint.layers import Attention, GatedDeltaNet
from engine.checkpoint.spec import ModelSpec
from engine.errors import StartupError

_ALIGNMENT = 128  # a multiple of the usual quantization groups and of the kernels' tiles
_MIN_UNITS = 4  # for each rank, or the alignment would unbalance them


@dataclass(frozen=True)
class Shard:
    """One rank's place among `size`. Where a split is uneven, rank 0 gets a smaller part, as it has more to do."""

    rank: int = 0
    size: int = 1

    @property
    def peers(self) -> tuple["Shard", ...]:
        """Every rank's shard in order, this one included."""
        return tuple(Shard(rank, self.size) for rank in range(self.size))

    def part(self, count: int) -> range:
        """This rank's part of the MLP's width or of the vocabulary."""
        unit = _ALIGNMENT
        while unit > 1 and count < unit * self.size * _MIN_UNITS:
            unit //= 2
        units = self._even_part(-(-count // unit))
        return range(units.start * unit, min(units.stop * unit, count))

    def kv_heads(self, spec: Attention | GatedDeltaNet) -> range:
        """With fewer KV heads than ranks, several ranks hold a copy of the same one."""
        if spec.kv_heads >= self.size:
            return self._even_part(spec.kv_heads)
        head = self.rank * spec.kv_heads // self.size
        return range(head, head + 1)

    def heads(self, spec: Attention | GatedDeltaNet) -> range:
        """The query heads of this rank's KV heads, split among the ranks that hold those. Needs size <= spec.heads."""
        own, group = self.kv_heads(spec), spec.heads // spec.kv_heads
        holders = [peer for peer in self.peers if peer.kv_heads(spec) == own]
        part = Shard(holders.index(self), len(holders))._even_part(len(own) * group)
        return range(own.start * group + part.start, own.start * group + part.stop)

    def _even_part(self, count: int) -> range:
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)


WHOLE = Shard()


def check_heads(spec: ModelSpec, ranks: int) -> None:
    if ranks > spec.fewest_heads:
        raise StartupError(f"{spec.source} has {spec.fewest_heads} attention heads, too few for {ranks} ranks.")


class Group(Protocol):
    """The ranks that run one model. All make the same calls in the same order, on contiguous float32 matrices."""

    @property
    def shard(self) -> Shard: ...

    @property
    def capturable(self) -> bool:
        """Whether `add_up` and `gather` may be called within `Kernels.capture`."""

    def add_up(self, partial: Tensor, total: Tensor) -> None:
        """total [rows, hidden] += the ranks' `partial`, summed in rank order, to the same bits on every rank."""

    def gather(self, part: Tensor, whole: Tensor) -> None:
        """Each rank's `part` becomes the columns `shard.part(vocab)` of whole [rows, vocab], on rank 0 at least."""
