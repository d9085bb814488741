"""The tensors of a head that is published apart from its target, and those that it borrows from the target."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.checkpoint.files import PICKLED_WEIGHTS, fetch_weights
from engine.checkpoint.layers import Projection
from engine.checkpoint.pickled import PickledCheckpoint
from engine.checkpoint.projections import Cut
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.tensors import Checkpoint, DummyCheckpoint, StoredCheckpoint
from engine.errors import StartupError
from engine.model.loader import Loader, round_matrix
from engine.model.shard import WHOLE
from engine.model.weights import Weights, draft_bits, open_checkpoint
from engine.plan import Plan
from forerun_kernels.protocol import Kernels, Matrix

logger = logging.getLogger("forerun.model")

ABSENT = -1e4
"""The logit of a token outside the draft vocabulary. It is finite, since a grammar may allow no other."""


class OutputHead(NamedTuple):
    matrix: Matrix
    target_ids: Tensor | None  # int64 [draft vocab], unless that is the whole vocabulary

    def spread(self, own: Tensor, out: Tensor) -> Tensor:
        """The logits `own` by the target's ids. `out` [at least as many rows, vocab] is `ABSENT` at all others."""
        return own if self.target_ids is None else out[: len(own)].scatter_(1, self.target_ids.expand_as(own), own)

    def new_logits(self, rows: int, vocab: int, device: torch.device) -> Tensor:
        """The `out` of `spread`."""
        return torch.full((0 if self.target_ids is None else rows, vocab), ABSENT, device=device)


class HeadTensors:
    """Rounds matrices as the speculative `quantization` says. `target` holds this rank's shard."""

    def __init__(self, spec: ModelSpec, plan: Plan, kernels: Kernels[Any, Any], target: Weights) -> None:
        self._spec, self._plan, self._kernels, self._target = spec, plan, kernels, target
        self._bits = bits = draft_bits(plan.config.speculative_config)
        self._dtype = getattr(torch, spec.dtype)
        self._dummy = plan.config.load_format == "dummy"
        logger.info("Loading %s in %s", spec.source, spec.dtype if bits is None else f"int{bits}")
        self._checkpoint: Checkpoint
        if self._dummy:
            self._checkpoint = DummyCheckpoint(self._dtype)
        elif (paths := fetch_weights(spec, plan.config.download_dir))[0].name == PICKLED_WEIGHTS:
            self._checkpoint = PickledCheckpoint(spec.source, paths[0])
        else:
            self._checkpoint = StoredCheckpoint(spec.source, paths)

    def __contains__(self, module: str) -> bool:
        return f"{module}.weight" in self._checkpoint

    def norm(self, name: str, width: int) -> Tensor:
        return self._checkpoint.read(f"{name}.weight", (width,)).to(self._kernels.device, torch.float32, copy=True)

    def matrix(self, names: Sequence[str], outputs: int, inputs: int) -> Matrix:
        matrix = self.unrounded(names, outputs, inputs)
        return matrix if self._bits is None else round_matrix(matrix, self._kernels, self._bits)

    def unrounded(self, names: Sequence[str], outputs: int, inputs: int) -> Matrix:
        """The named projections, each [outputs, inputs], stacked."""
        read = self._checkpoint.read
        weight = torch.cat([read(f"{name}.weight", (outputs, inputs)) for name in names])
        biased = f"{names[0]}.bias" in self._checkpoint
        bias = torch.cat([read(f"{name}.bias", (outputs,)) for name in names]).float() if biased else None
        return self._kernels.pack(weight.to(self._dtype), bias)

    def embedding(self) -> Matrix:
        if "embed_tokens" in self or self._spec.hidden != self._plan.target.hidden:
            return self.matrix(["embed_tokens"], self._spec.vocab, self._spec.hidden)
        return self._whole_embedding if self._is_sharded else self._target.embedding

    def output_head(self, draft_vocab: int) -> OutputHead:
        spec, target = self._spec, self._plan.target
        if "lm_head" in self or (draft_vocab, spec.hidden) != (target.vocab, target.hidden):
            return OutputHead(self.matrix(["lm_head"], draft_vocab, spec.hidden), self._target_ids(draft_vocab))
        if self._is_sharded and target.tied_embeddings:
            return OutputHead(self._whole_embedding, None)
        if self._is_sharded:
            loader = self._target_loader
            return OutputHead(loader.matrix([(Projection("lm_head"), Cut.of(target.vocab))], loader.hidden), None)
        # It is much of a pass, so a narrower copy is worth its memory.
        if self._bits and not target.quantization and self._bits < (self._plan.target_bits or 16):
            return OutputHead(round_matrix(self._target.head, self._kernels, self._bits), None)
        return OutputHead(self._target.head, None)

    @property
    def _is_sharded(self) -> bool:
        return self._target.embedding.outputs < self._plan.target.vocab

    @cached_property
    def _target_loader(self) -> Loader:
        target = self._plan.target
        bits = None if target.quantization else self._bits
        rounding = partial(round_matrix, kernels=self._kernels, bits=bits) if bits else None
        return Loader(open_checkpoint(target, self._plan.config, bits), self._kernels, WHOLE, rounding, rounding)

    @cached_property
    def _whole_embedding(self) -> Matrix:
        loader = self._target_loader
        return loader.table("model.embed_tokens", Cut.of(loader.vocab), loader.hidden)

    def _target_ids(self, draft_vocab: int) -> Tensor | None:
        """d2t holds the distance from each draft id to the target's. With the whole vocabulary it means nothing."""
        vocab, ids = self._spec.vocab, torch.arange(draft_vocab)
        if draft_vocab == vocab:
            return None
        if not self._dummy:
            ids += self._checkpoint.read_as("d2t", (draft_vocab,), torch.int64, torch.int32)
        if ids.min() < 0 or ids.max() >= vocab:
            raise StartupError(f"d2t of {self._spec.source} must map its {draft_vocab} tokens to ids below {vocab}.")
        return ids.to(self._kernels.device)
