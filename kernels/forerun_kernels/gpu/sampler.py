"""The sampler of `forerun_kernels.sampling` for a whole batch, without waiting for the device.

Small sorts, selections and maxima come from torch: they round nothing, so the batch cannot change them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun_kernels.gpu import drawing, filters, thresholds
from forerun_kernels.gpu.likeliest import likeliest
from forerun_kernels.gpu.resident import Resident
from forerun_kernels.gpu.rules import is_ranked, upload_rules
from forerun_kernels.sampling import MAX_MARGIN, NO_TOKEN, Draw, Sampled, SampleRow
from forerun_kernels.transfer import download

_SLAB = 64  # rows at a time; bounds the copies of their logits


def draw(logits: Tensor, rows: Sequence[SampleRow], resident: Resident) -> Draw:
    top = min(max(row.logprobs or 0 for row in rows), logits.shape[1])
    parts = [slice(at, at + _SLAB) for at in range(0, len(rows), _SLAB)]
    slabs = [_sample_slab(logits[part], rows[part], resident, top) for part in parts]
    results = torch.cat(slabs) if len(slabs) > 1 else slabs[0]
    copy = download(results)
    return Draw(results[:, 0], lambda: [_read(each, row, top) for each, row in zip(copy.tolist(), rows, strict=True)])


def _sample_slab(logits: Tensor, rows: Sequence[SampleRow], resident: Resident, top: int) -> Tensor:
    """float64 [rows, 5 + 2 * top]: what `drawing.draw` returns, then the likeliest tokens and their raw logits."""
    rules = upload_rules(rows, resident)
    adjusted, peaks = filters.adjust(logits, rules)
    if any(map(is_ranked, rows)):
        thresholds.raise_floors(adjusted, peaks, rules)
    results = drawing.draw(logits, adjusted, peaks.amax(1), rules)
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
