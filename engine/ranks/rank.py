"""One process's part in a replica's forward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from torch import Tensor

from engine.checkpoint.spec import ModelSpec
from engine.model.cache import KVCache
from engine.model.decoder import Decoder
from engine.model.inputs import Move, Replay, Span
from engine.model.shard import WHOLE
from engine.model.weights import Weights
from engine.plan import Plan
from engine.ranks.distributed import DistributedGroup
from engine.ranks.peers import Peers, RankLost
from forerun_kernels.host import usable_cores
from forerun_kernels.protocol import Kernels
from forerun_kernels.select import load_kernels

if TYPE_CHECKING:
    from engine.ranks.shared import SharedMemoryGroup

    Group = SharedMemoryGroup | DistributedGroup

_Method = Literal["forward", "feed", "replay", "move"]


class _Order(NamedTuple):
    decoder: int
    method: _Method
    argument: Sequence[Any]


class Rank:
    """By default the only one. `neighbours` counts the ranks that share this one's machine, itself included."""

    def __init__(
        self, kernels: Kernels[Any, Any], group: Group | None = None, peers: Peers | None = None, neighbours: int = 1
    ) -> None:
        self.kernels = kernels
        self.group = group
        self.shard = group.shard if group else WHOLE
        self.peers = peers or Peers()
        self.neighbours = neighbours
        self._decoders: list[Decoder] = []
        self._failure: str | None = None

    @classmethod
    def start(cls, plan: Plan, peers: Peers, threads: int | None = None) -> Self:
        """By default the ranks of a machine share its cores equally."""
        config = plan.config
        neighbours = peers.exchange(peers.host).count(peers.host)
        threads = threads or max(1, usable_cores() // (neighbours * plan.replicas_per_machine))
        kernels = load_kernels(config.kernels, threads, graphs=not config.enforce_eager)
        return cls(kernels, _group(plan, peers, kernels, neighbours) if peers.size > 1 else None, peers, neighbours)

    def decoder(
        self, spec: ModelSpec, weights: Weights, cache: KVCache, max_len: int, taps: tuple[int, ...] = ()
    ) -> Decoder:
        """A decoder of this rank's shard. Every rank must make the same ones in the same order."""
        arguments = spec, weights, cache, self.kernels, max_len, self.group, taps
        if self.peers.size == 1:
            return Decoder(*arguments)
        decoder = _Leading(*arguments)
        decoder.lead = partial(self._lead, len(self._decoders))
        self._decoders.append(decoder)
        return decoder

    def follow(self) -> None:
        """On the other ranks: run what rank 0 broadcasts, until it goes."""
        while True:
            try:
                order: _Order = self.peers.next_message()
            except RankLost:
                return
            self._obey(order)

    def _obey(self, order: _Order, *own: object) -> Any:
        return getattr(Decoder, order.method)(self._decoders[order.decoder], order.argument, *own)

    def _lead(self, decoder: int, method: _Method, argument: Sequence[Any], *own: object) -> Any:
        """A pass that breaks off leaves the ranks out of step. So it is the last, even if it only was a draft's."""
        if self._failure:
            raise RankLost(self._failure)
        try:
            self.peers.broadcast(order := _Order(decoder, method, argument))
            return self._obey(order, *own)
        except Exception as error:
            self._failure = f"A forward pass on {self.peers.size} ranks broke off: {error}"
            raise RankLost(self._failure) from error


def _group(plan: Plan, peers: Peers, kernels: Kernels[Any, Any], neighbours: int) -> Group:
    if peers.size == neighbours and kernels.device.type == "cpu" and plan.config.kernels != "triton":
        from engine.ranks.shared import SharedMemoryGroup  # a GPU machine need not have the C++ kernels
        from forerun_kernels.cpu import CpuKernels

        if isinstance(kernels, CpuKernels):
            widest = max(max(spec.vocab, peers.size * spec.hidden) for spec in plan.models)
            return SharedMemoryGroup(peers, kernels, widest, plan.config.step_timeout)
    return DistributedGroup(peers, kernels.platform.collectives, plan.config.step_timeout)


class _Leading(Decoder):
    """Takes the other ranks along, except in the passes that each decoder runs while it is made."""

    lead: Callable[..., Any] | None = None

    def forward(self, spans: Sequence[Span]) -> Tensor:
        return self.lead("forward", spans) if self.lead else super().forward(spans)

    def feed(self, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        assert self.lead
        return self.lead("feed", spans, drawn)

    def replay(self, replays: Sequence[Replay]) -> None:
        assert self.lead
        self.lead("replay", replays)

    def move(self, moves: Sequence[Move]) -> None:
        assert self.lead
        self.lead("move", moves)
