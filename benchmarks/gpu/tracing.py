"""Records what a worker on the meta device asks of a GPU: launches, graphs with their memory, uploads and waits."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.hollow import hollow, weightless
from engine.ranks import distributed

EXCHANGE = "exchange"
"""The name of every launch that is part of a sum across ranks."""

_SEGMENT_BYTES = 2 << 20
_TOKENS = range(7, 8)  # always the same, so that every proposer drafts as deep as it may


class Pool:
    """Takes more than torch's allocator: it rounds every block up to a segment, and never splits or joins any."""

    def __init__(self) -> None:
        self.reserved = 0
        self._free: list[int] = []

    def allocate(self, tensor: Tensor) -> None:
        needed = tensor.nbytes + -tensor.nbytes % _SEGMENT_BYTES
        if fitting := [size for size in self._free if size >= needed]:
            self._free.remove(needed := min(fitting))
        else:
            self.reserved += needed
        weakref.finalize(tensor.untyped_storage(), self._free.append, needed)


@dataclass
class Counts:
    launches: list[str] = field(default_factory=list)  # outside any graph
    replays: int = 0
    waits: int = 0
    uploaded_bytes: int = 0


class _Lists(TorchFunctionMode):
    """Python's lists reach a GPU by a blocking copy, which the meta device skips."""

    def __init__(self, upload: Callable[[int], None]) -> None:
        super().__init__()
        self._upload = upload

    def __torch_function__(self, function: Any, types: object, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and _is_on_device(result):
            if not isinstance(arguments[function is Tensor.new_tensor], Tensor):
                self._upload(result.nbytes)
        elif function in (Tensor.__getitem__, Tensor.__setitem__) and _is_on_device(arguments[0]):
            for index in arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],):
                if isinstance(index, list | range | np.ndarray):
                    self._upload(8 * len(index))
        return result


class Trace(TorchDispatchMode):
    def __init__(self, compile_kernel: Callable[..., None]) -> None:
        super().__init__()
        self.counts = Counts()  # since the caller last replaced it
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._compile = compile_kernel
        self._capturing: Any = None
        self._exchanging = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        add_up, trace = distributed.DistributedGroup.add_up, self

        class Graph:
            own_pool: Pool
            launches: list[str]

            def pool(self) -> Pool:
                return self.own_pool

            def replay(self) -> None:
                trace.counts.replays += 1

        def exchange(*arguments: Any) -> None:
            self._exchanging = True
            add_up(*arguments)
            self._exchanging = False

        with (
            hollow(torch.device("meta"), self._launch, self._wait, _TOKENS),
            weightless(),
            patch.object(torch.cuda, "CUDAGraph", Graph),
            patch.object(torch.cuda, "graph", self._capture),
            patch.object(distributed, "_store", lambda *_: None),
            patch.object(distributed, "_nccl", lambda *_: SimpleNamespace(_allgather_base=self._gather)),
            patch.object(distributed.DistributedGroup, "add_up", exchange),
            _Lists(self._upload),
            self,
        ):
            yield

    def __torch_dispatch__(self, operation: Any, types: object, arguments: Any = (), options: Any = None) -> Any:
        """torch itself refuses to read a meta tensor, so no wait of that kind can go unnoticed."""
        result = operation(*arguments, **options or {})
        if operation.is_view or not (made := [each for each in tree_leaves(result) if _is_on_device(each)]):
            return result
        name = operation.overloadpacket.__name__
        given = [each for each in tree_leaves(arguments) if isinstance(each, Tensor) and each.dim()]
        if sent := sum(each.nbytes for each in given if not each.is_meta):
            self.counts.uploaded_bytes += sent
            self.counts.waits += not (options or {}).get("non_blocking")
        if "empty" not in name:
            self._record(name)
        if self._capturing and not operation._schema.is_mutable:
            for tensor in made:
                self._capturing.own_pool.allocate(tensor)
        return result

    def _launch(self, function: Any, *arguments: object, **options: object) -> None:
        self._compile(function, *arguments, **options)
        self._record(function.__name__)

    def _gather(self, *_: object) -> SimpleNamespace:
        self._record("all-gather")
        return SimpleNamespace(wait=lambda: None)  # NCCL's makes the stream wait, and not the host

    def _record(self, name: str) -> None:
        (self._capturing or self.counts).launches.append(EXCHANGE if self._exchanging else name)

    def _upload(self, size: int) -> None:
        self.counts.uploaded_bytes += size
        self._wait()

    def _wait(self) -> None:
        self.counts.waits += 1

    @contextlib.contextmanager
    def _capture(self, graph: Any, pool: Pool | None, capture_error_mode: str) -> Iterator[None]:
        graph.own_pool, graph.launches, self._capturing = pool or Pool(), [], graph
        self.graphs.add(graph)
        yield
        self._capturing = None


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta
