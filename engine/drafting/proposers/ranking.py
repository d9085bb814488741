"""From a few tokens' probabilities to their chances of being sampled, given the noise that the target will use."""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from engine.drafting.acceptance import grade
from engine.drafting.interface import Guess
from forerun_kernels.protocol import Kernels
from forerun_kernels.sampling import GOLDEN, NO_TOKEN, Sampled, SampleRow, mask_allows, mix, noise_key

MODEL_GUESSES = 10
_SHARPNESS = 1.25  # a model's favourite wins more often than its probability says
_MASKED_REST = 0.1  # of the allowed tokens' weight: the other tokens' probability says little under a mask
_WORD = (1 << 64) - 1


def scores(row: SampleRow, logprobs: Iterable[tuple[int, float]], trust: float = 1.0) -> dict[int, float]:
    """The allowed tokens' logprobs with the sampler's noise, which counts for less the less they can be trusted."""
    vocab, mask, scale = row.rule.vocab, row.mask, trust * row.rule.temperature
    allowed = {
        token: value for token, value in logprobs if token < vocab and (mask is None or mask_allows(mask, token))
    }
    if scale:
        key = noise_key(row.rule.seed, row.position)
        for token in allowed:
            uniform = ((mix(key + GOLDEN * (token + 1) & _WORD) >> 32) + 0.5) / 2**32
            allowed[token] -= scale * math.log(-math.log(uniform))
    return allowed


def chances(row: SampleRow, scored: dict[int, float], rest: float, sharpness: float = 1.0) -> list[tuple[int, float]]:
    """The likeliest first. `rest` is the weight of the tokens that have no score."""
    ranked = sorted(scored.items(), key=itemgetter(1), reverse=True)
    if not ranked:
        return []
    # Under a mask the allowed tokens may all be very unlikely. Without one, only noise lifts a score above 0.
    best = ranked[0][1] if row.mask is not None else max(ranked[0][1], 0.0)
    weights = [math.exp(sharpness * (score - best)) for _, score in ranked]
    total = sum(weights)
    total += rest * math.exp(-sharpness * best) if row.mask is None else rest * _MASKED_REST * total
    return [(token, weight / total) for (token, _), weight in zip(ranked, weights, strict=True)]


def sample_guesses(kernels: Kernels[Any, Any], logits: Tensor, rows: Sequence[SampleRow]) -> list[Sequence[Guess]]:
    """From a draft model's logits [rows, vocab]. The first guess is what the target would choose from the same."""
    sampled = kernels.sample(logits, [row._replace(logprobs=MODEL_GUESSES) for row in rows])
    return [model_guesses(row, each) for row, each in zip(rows, sampled, strict=True)]


def model_guesses(row: SampleRow, sampled: Sampled) -> Sequence[Guess]:
    if sampled.token == NO_TOKEN:
        return ()
    # Penalties and filters are the sampler's to know. Its winner stays first, and leads by at least its margin.
    scored = scores(row, [*sampled.top, (sampled.token, sampled.logprob)])
    winner = scored.pop(sampled.token, sampled.logprob)
    scored = {sampled.token: winner} | {token: min(score, winner - sampled.margin) for token, score in scored.items()}
    rest = max(1 - sum(math.exp(logprob) for _, logprob in sampled.top), 1e-3) ** _SHARPNESS / 2
    kind = row.rule.temperature > 0, row.mask is None
    return [
        Guess(token, (grade(chance), token == sampled.token, kind), chance)
        for token, chance in chances(row, scored, rest, _SHARPNESS)
    ]
