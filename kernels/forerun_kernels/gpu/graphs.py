"""CUDA graphs that share one pool of memory."""

import gc
from collections.abc import Callable
from weakref import WeakSet

import torch


class Graphs:
    """One graph's temporaries may lie where another's did, since graphs replay one at a time and keep none."""

    def __init__(self) -> None:
        self._alive: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def record(self, launch: Callable[[], object]) -> Callable[[], None]:
        launch()  # compiles and loads its kernels, which a capture does not allow
        # A pool dies with its last graph, and torch fails an assertion if its handle is used after that.
        earlier = next(iter(self._alive), None)
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # a capture does not allow another graph to be freed
        try:
            with torch.cuda.graph(graph, earlier.pool() if earlier else None, capture_error_mode="thread_local"):
                launch()
        finally:
            if collecting:
                gc.enable()
        self._alive.add(graph)
        return graph.replay
