"""A batch of any size, as passes of a bounded size. Small passes are captured once and replayed."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from engine.model.forward import ForwardPass
from engine.model.inputs import KEPT_ROWS, PASS_ROWS, Move, Replay, Span, cut_into_passes
from engine.model.layers.context import Stage
from engine.model.mover import Mover
from engine.model.padding import new_inputs
from forerun_kernels.protocol import Kernels

__all__ = ["PASS_ROWS", "Decoder", "Span"]

CAPTURE_ROWS = 128  # past this and the platform's buckets, Python's share of a pass is too small to be worth a program
MAX_PROGRAMS = 256

Program = list[Callable[[], None]]


class Decoder(ForwardPass):
    """Runs a model over flat batches. Several decoders may share one cache, as the target and its `self` draft do.

    After `forward`, `tapped` is float32 [rows, len(taps) * hidden]: the residual stream before the layers `taps`.
    The number of layers stands for the last one's output.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        kernels, cache = self.kernels, self.cache
        self._inputs = new_inputs(
            kernels, self.pass_rows, self.max_model_len, cache.block_size, cache.blocks, self.spec.recurrent
        )
        self.captured_rows = max((CAPTURE_ROWS, *self._inputs.buckets))
        self._logits = torch.empty(self.captured_rows, self.spec.logits, dtype=torch.float32, device=kernels.device)
        self._programs: OrderedDict[tuple[int, int], tuple[Program, Tensor]] = OrderedDict()
        self._tapped, self._rows = self._pass_tapped, 0
        self._mover = Mover(kernels, cache)
        self._replaying: Program = []
        if self.spec.recurrent:  # with no run staged yet. Rows outside the runs cost nothing, so one size serves.
            self._replaying = capture(kernels, self.replay_stages(self._inputs.views(KEPT_ROWS, 0)[0]))
        # Now, so that no step waits for a capture or runs out of memory in one. The largest leaves room for the rest.
        for rows in reversed(self._inputs.buckets):
            for logits in (1, 0) if rows > CAPTURE_ROWS else (1,):
                self.forward([Span([0], 0, [cache.blocks], logits)] * rows)

    @property
    def tapped(self) -> Tensor:
        return self._tapped[: self._rows]

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Store the spans' KV. Returns float32 [sum of `Span.logits`, vocab], valid until the next call."""
        return self._forward(spans, None)

    def feed(self, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        """`forward` with the tokens `drawn` [rows], which are on the device. Of several ranks, only rank 0 has them."""
        if self._group:
            total = self._logits.new_zeros(1, sum(len(span.tokens) for span in spans))
            self._group.add_up(torch.zeros_like(total) if drawn is None else drawn.float()[None], total)
            drawn = total[0]
        return self._forward(spans, drawn)

    def replay(self, replays: Sequence[Replay]) -> None:
        """Advance recurrent states over the draft rows that were accepted."""
        self._inputs.stage_replays(replays)
        _run(self._replaying)

    def move(self, moves: Sequence[Move]) -> None:
        """Bring the KV of the paths that were accepted to their positions."""
        self._mover.move(moves)

    def _forward(self, spans: Sequence[Span], drawn: Tensor | None) -> Tensor:
        self._tapped, self._rows = self._pass_tapped, sum([len(span.tokens) for span in spans])
        if 0 < self._rows <= self.captured_rows:
            rows, wanted = self._inputs.stage([span for span in spans if len(span.tokens)], drawn)
            if not (bucket := self._inputs.bucket(rows)):
                program, logits = self._program(rows, wanted)
                _run(program)
                return logits
            # A large pass that is mostly a prompt has a program of its own, which scores fewer rows.
            program, logits = self._program(bucket, min(bucket, CAPTURE_ROWS) if wanted <= CAPTURE_ROWS else bucket)
            _run(program)
            return logits[:wanted]

        # Many logits are rare and large, so their memory is not kept.
        total = sum(span.logits for span in spans)
        logits = self._logits[:total] if total <= len(self._logits) else self._logits.new_empty(total, self.spec.logits)
        self._tapped = self._tapped.new_empty(self._rows, self._tapped.shape[1])
        row = done = 0
        for part in cut_into_passes(spans, self.pass_rows):
            end = row + sum(len(span.tokens) for span in part)
            rows, wanted = self._inputs.stage(part, None if drawn is None else drawn[row:end])
            _run(stage.run for stage in self._staged(rows, logits[done : done + wanted]))
            self._tapped[row:end] = self._pass_tapped[:rows]
            row, done = end, done + wanted
        return logits

    def _program(self, rows: int, wanted: int) -> tuple[Program, Tensor]:
        """The captured pass of this shape, and the logits that it fills."""
        shape = rows, wanted
        if shape not in self._programs:
            logits = self._logits[:wanted]
            self._programs[shape] = capture(self.kernels, self._staged(rows, logits)), logits
            if len(self._programs) > MAX_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(shape)
        return self._programs[shape]

    def _staged(self, count: int, logits: Tensor) -> Iterator[Stage]:
        """One pass over the `count` staged rows."""
        batch, wanted = self._inputs.views(count, len(logits))
        all_wanted = len(wanted) == count and count not in self._inputs.buckets
        return self.stages(batch, None if all_wanted else wanted, logits)


def capture(kernels: Kernels[Any, Any], stages: Iterable[Stage]) -> Program:
    """Each stretch of capturable stages becomes one call."""
    program: Program = []
    for capturable, stretch in groupby(stages, lambda stage: stage.capturable):
        calls = [stage.run for stage in stretch]
        program += [kernels.capture(partial(_run, calls))] if capturable else calls
    return program


def _run(calls: Iterable[Callable[[], None]]) -> None:
    for call in calls:
        call()
