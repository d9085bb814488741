"""The sampler of `forerun_kernels.sampling`, step by step."""

import math

import numpy as np
from numpy.typing import NDArray

from forerun_kernels.reference.arithmetic import Floats, exp, log, total
from forerun_kernels.sampling import (
    GOLDEN,
    MAX_MARGIN,
    MIX_MULTIPLIERS,
    NO_TOKEN,
    Sampled,
    SampleRow,
    SampleRule,
    noise_key,
)

Tokens = NDArray[np.intp]


def sample_row(raw: Floats, row: SampleRow) -> Sampled:
    """raw: float32 [width], the model's logits."""
    if not np.isfinite(raw.max()):
        return Sampled(NO_TOKEN, 0.0)
    token, margin = _choose(raw, row) if row.given is None else (row.given, 0.0)
    if token == NO_TOKEN or row.logprobs is None:
        return Sampled(token, margin)
    shifted = raw.astype(np.float64) - raw.max()
    logprobs = shifted - math.log(total(exp(shifted)))
    likeliest = np.argsort(-raw, kind="stable")[: row.logprobs].tolist()
    return Sampled(token, margin, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in likeliest))


def survivors(raw: Floats, row: SampleRow) -> tuple[Tokens, Floats]:
    """The tokens that may be drawn, in rising order, and their float64 logits less the largest."""
    logits = _adjust(raw, row)
    tokens = np.flatnonzero(logits > -np.inf)
    shifted = logits[tokens].astype(np.float64) - logits.max()
    if row.rule.temperature == 0 or len(tokens) == 0:
        return tokens, shifted
    kept = shifted >= _lowest_kept(shifted, row.rule)
    return tokens[kept], shifted[kept]


def noise(seed: int, position: int, tokens: Tokens) -> Floats:
    words = np.uint64(noise_key(seed, position)) + np.uint64(GOLDEN) * (tokens + 1).astype(np.uint64)
    words = (words ^ words >> 30) * np.uint64(MIX_MULTIPLIERS[0])
    words = (words ^ words >> 27) * np.uint64(MIX_MULTIPLIERS[1])
    uniform = (((words ^ words >> 31) >> 32).astype(np.float64) + 0.5) / 2**32
    return -log(-log(uniform))


def _choose(raw: Floats, row: SampleRow) -> tuple[int, float]:
    """The winner and its margin."""
    tokens, scores = survivors(raw, row)
    if len(tokens) == 0:
        return NO_TOKEN, 0.0
    if row.rule.temperature > 0:
        scores = scores + row.rule.temperature * noise(row.rule.seed, row.position, tokens)
    best = scores.argmax()
    runner_up = np.delete(scores, best).max(initial=-np.inf)
    return int(tokens[best]), min(float(scores[best] - runner_up), MAX_MARGIN)


def _adjust(raw: Floats, row: SampleRow) -> Floats:
    """float32 [vocab]: the logits after bias and penalties, and -inf where the mask forbids a token."""
    rule = row.rule
    logits = raw[: rule.vocab]
    with np.errstate(over="ignore"):
        if rule.bias is not None:
            logits = logits + rule.bias
        if rule.history is not None:
            pending = np.bincount(np.array(row.pending, dtype=np.intp), minlength=rule.vocab)
            logits = _penalize(logits, rule.history + 2 * pending, rule)
    if row.mask is not None:
        ids = np.arange(rule.vocab)
        logits = np.where(row.mask[ids // 32] >> ids % 32 & 1, logits, -np.inf)
    # An extreme penalty can overflow, and inf - inf would spoil every score.
    return np.minimum(logits, np.finfo(np.float32).max)


def _penalize(logits: Floats, history: NDArray[np.intp], rule: SampleRule) -> Floats:
    damped = np.where(logits > 0, logits / rule.repetition_penalty, logits * rule.repetition_penalty)
    logits = np.where(history > 0, damped, logits)
    generated = (history // 2).astype(np.float32)
    return np.where(generated > 0, logits - (rule.presence_penalty + generated * rule.frequency_penalty), logits)


def _lowest_kept(shifted: Floats, rule: SampleRule) -> float:
    """Each filter keeps the logits from some value up, so equal logits stay or go together."""
    falling = np.sort(shifted)[::-1]
    if 0 < rule.top_k < len(falling):
        falling = falling[falling >= falling[rule.top_k - 1]]
    with np.errstate(over="ignore"):
        weights = exp(falling / rule.temperature)
    kept = weights >= rule.min_p
    if rule.top_p < 1:
        running = np.cumsum(weights)
        kept[1:] &= running[:-1] < rule.top_p * running[-1]
    return float(falling[kept][-1])
