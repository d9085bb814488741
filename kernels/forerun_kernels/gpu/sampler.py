"""The sampler of `forerun_kernels.sampling` for a whole batch, without waiting for the device.

Small sorts, selections and maxima come from torch: they round nothing, so the batch cannot change them.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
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
    copy = download(results).numpy()
    return Draw(results[:, 0], partial(_read, copy, rows, top))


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


def _read(results: NDArray[np.float64], rows: Sequence[SampleRow], top: int) -> list[Sampled]:
    """The device idles meanwhile, so numpy does the arithmetic."""
    tokens, leads, logits, largest, log_totals = results[:, :5].T
    columns = tokens.astype(np.int64).tolist(), np.minimum(leads, MAX_MARGIN).tolist()
    if all(row.logprobs is None and row.given is None for row in rows) and NO_TOKEN not in columns[0]:
        return list(map(Sampled, *columns))
    with np.errstate(invalid="ignore"):  # of a row that is not finite
        logprobs = (logits - largest - log_totals).tolist()
        best_logprobs = (results[:, 5 + top :] - largest[:, None] - log_totals[:, None]).tolist()
        best = results[:, 5 : 5 + top].astype(np.int64).tolist()
    sampled = []
    for row, token, lead, logprob, others, theirs in zip(rows, *columns, logprobs, best, best_logprobs, strict=True):
        margin = lead if row.given is None and token != NO_TOKEN else 0.0
        if row.logprobs is None or token == NO_TOKEN:
            sampled.append(Sampled(token, margin))
        else:
            sampled.append(Sampled(token, margin, logprob, tuple(zip(others[: row.logprobs], theirs, strict=False))))
    return sampled
