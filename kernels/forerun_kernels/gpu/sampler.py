"""The sampler of `forerun_kernels.sampling` for a whole batch, with one wait for the device at its end.

Sorts, selections and maxima come from torch: they round nothing, so the batch cannot change them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun_kernels.gpu import drawing, filters
from forerun_kernels.gpu.likeliest import likeliest
from forerun_kernels.gpu.resident import Resident
from forerun_kernels.gpu.rules import is_ranked, upload_rules
from forerun_kernels.sampling import MAX_MARGIN, NO_TOKEN, Sampled, SampleRow

_SLAB = 64  # rows at a time; bounds the copies that a sort makes


def sample(logits: Tensor, rows: Sequence[SampleRow], resident: Resident) -> list[Sampled]:
    if not rows:
        return []
    top = min(max(row.logprobs or 0 for row in rows), logits.shape[1])
    parts = [slice(at, at + _SLAB) for at in range(0, len(rows), _SLAB)]
    slabs = [_sample_slab(logits[part], rows[part], resident, top) for part in parts]
    return [_read(result, row, top) for result, row in zip(torch.cat(slabs).tolist(), rows, strict=True)]


def _sample_slab(logits: Tensor, rows: Sequence[SampleRow], resident: Resident, top: int) -> Tensor:
    """float64 [rows, 5 + 2 * top]: what `drawing.draw` returns, then the likeliest tokens and their raw logits."""
    rules = upload_rules(rows, resident)
    adjusted = filters.adjust(logits, rules)
    if any(map(is_ranked, rows)):
        filters.raise_floors(adjusted.sort(descending=True).values, rules)
    results = drawing.draw(logits, adjusted, rules)
    if top == 0:
        return results
    tokens = likeliest(logits, top)
    return torch.cat([results, tokens.double(), logits.gather(1, tokens).double()], dim=1)


def _read(result: list[float], row: SampleRow, top: int) -> Sampled:
    token, lead, logit, largest, log_total, *best = result
    if token == NO_TOKEN:
        return Sampled(NO_TOKEN, 0.0)
    margin = min(lead, MAX_MARGIN) if row.given is None else 0.0
    if row.logprobs is None:
        return Sampled(int(token), margin)
    pairs = zip(best[: min(row.logprobs, top)], best[top:], strict=False)
    others = tuple((int(other), raw - largest - log_total) for other, raw in pairs)
    return Sampled(int(token), margin, logit - largest - log_total, others)
