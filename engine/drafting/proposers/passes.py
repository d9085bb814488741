"""A head's passes, in which every row has a state beside its token. Small ones are captured once and replayed."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from engine.model.cache import KVCache
from engine.model.decoder import CAPTURE_ROWS, Program, capture
from engine.model.inputs import PASS_ROWS, Span, cut_into_passes
from engine.model.layers.context import Context, Stage, Workspace
from engine.model.padding import new_inputs
from forerun_kernels.protocol import Kernels
from forerun_kernels.transfer import upload

STATES, RESULTS = "states", "results"
"""The buffers that a pass reads and fills."""

Stages = Callable[[Context], Iterator[Stage]]


class Passes:
    """`widths` are those of the states, the residual stream and the results."""

    def __init__(self, stages: Stages, workspace: Workspace, cache: KVCache, widths: tuple[int, int, int]) -> None:
        self._stages, self._workspace = stages, workspace
        self._states, self._stream, self._results = map(workspace.buffer, (STATES, "stream", RESULTS), widths)
        self._inputs = new_inputs(workspace.kernels, PASS_ROWS, workspace.max_model_len, cache.block_size, cache.blocks)
        self._programs: dict[int, Program] = {}
        self._states.zero_()  # for padding rows
        for rows in reversed(self._inputs.buckets):  # now, so that no step waits for a capture
            self.run([Span([0], 0, [cache.blocks], 0)] * rows, self._states.new_zeros(rows, widths[0]))

    def run(self, spans: Sequence[Span], states: Tensor, drawn: Tensor | None = None) -> Tensor:
        """From states [rows, width] to results [rows, width], which are the caller's to keep."""
        results, done = states.new_empty(len(states), self._results.shape[1]), 0
        for part in cut_into_passes(spans, PASS_ROWS):
            rows = sum(len(span.tokens) for span in part)
            self._inputs.stage(part, None if drawn is None else drawn[done : done + rows])
            self._states[:rows] = states[done : done + rows]
            for call in self._program(self._inputs.bucket(rows) or rows):
                call()
            results[done : done + rows] = self._results[:rows]
            done += rows
        return results

    def _program(self, rows: int) -> Program:
        if rows not in self._programs:
            stages = self._stages(Context(self._workspace, self._inputs.views(rows, 0)[0], self._stream[:rows]))
            if rows > CAPTURE_ROWS and rows not in self._inputs.buckets:
                return [stage.run for stage in stages]
            self._programs[rows] = capture(self._workspace.kernels, stages)
        return self._programs[rows]


def take_rows(kernels: Kernels[Any, Any], x: Tensor, rows: Sequence[int]) -> Tensor:
    taken = x.new_empty(len(rows), x.shape[1])
    kernels.take_rows(x, upload(np.array(rows, np.int32), x.device), taken)
    return taken


def wanted_rows(spans: Sequence[Span]) -> list[int]:
    ends = zip(spans, accumulate(len(span.tokens) for span in spans), strict=True)
    return [row for span, end in ends for row in range(end - span.logits, end)]


def final_states(kernels: Kernels[Any, Any], tapped: Tensor, rows: Sequence[int], norm: Tensor, eps: float) -> Tensor:
    """Both kinds of MTP head read the target's last hidden state after its final norm."""
    states = tapped.new_empty(len(rows), tapped.shape[1])
    kernels.rms_norm(take_rows(kernels, tapped, rows), norm, eps, states)
    return states
