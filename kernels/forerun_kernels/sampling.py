"""The sampler's inputs, its results and its definition, which every back end follows.

A token is a pure function of one row of logits and its `SampleRow`. In order:

1. Add `bias`.
2. Penalties, counting `pending` as generated. For a token that was seen (in the prompt, or generated), divide
   a positive logit by `repetition_penalty` and multiply any other. Then, for a token generated n > 0 times,
   subtract `presence_penalty + n * frequency_penalty`.
3. Drop ids from `vocab` up (an embedding's padding) and those whose bit in `mask` is clear.
4. At temperature 0, every token left survives and its score is its logit. Otherwise, with probabilities at
   that temperature, renormalized after each filter: top-k keeps what is no less than the k-th largest; top-p
   keeps a token while the strictly likelier ones hold less than `top_p`; min-p keeps what has at least `min_p`
   of the largest probability. A survivor scores `logit - largest logit + temperature * noise`, in float64.
5. The best score wins, and a tie goes to the lower id.

The noise of token t is `-log(-log(u))` in float64, where `u = ((mix(key + GOLDEN * (t + 1)) >> 32) + 0.5) / 2**32`
with wrapping 64-bit arithmetic and `key = noise_key(seed, position)`: output t of a SplitMix64 stream.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

GOLDEN = 0x9E3779B97F4A7C15
MIX_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
MAX_MARGIN = 16.0
NO_TOKEN = -1
_WORD = (1 << 64) - 1

Mask = NDArray[np.int32]
"""[ceil(vocab / 32)]: token t is allowed if bit t % 32 of word t // 32 is set."""


def pack_mask(allowed: NDArray[np.bool_]) -> Mask:
    """From one flag a token."""
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def mask_allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def mix(word: int) -> int:
    """SplitMix64's finalizer."""
    word = (word ^ word >> 30) * MIX_MULTIPLIERS[0] & _WORD
    word = (word ^ word >> 27) * MIX_MULTIPLIERS[1] & _WORD
    return word ^ word >> 31


def noise_key(seed: int, position: int) -> int:
    return mix((mix((seed + GOLDEN) & _WORD) + GOLDEN * position) & _WORD)


@dataclass(frozen=True, eq=False)
class SampleRule:
    """What all of one request's rows share.

    bias: float32 [vocab].
    history: int32 [vocab], twice the times a token was generated, plus one if the prompt has it. None means that no
        penalty applies.

    A back end may keep copies of both, so they change only through `count`.
    """

    vocab: int  # at most the logits' width
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: NDArray[np.float32] | None = None
    history: NDArray[np.int32] | None = None
    counted: list[int] = field(default_factory=list, init=False)

    def count(self, token: int) -> None:
        """A token was generated."""
        if self.history is not None:
            self.history[token] += 2
            self.counted.append(token)


class SampleRow(NamedTuple):
    rule: SampleRule
    position: int  # of the token being chosen
    pending: Sequence[int] = ()  # draft tokens before it, which `rule.history` does not hold
    mask: Mask | None = None
    logprobs: int | None = None  # report the token's logprob, and this many of the likeliest tokens
    given: int | None = None  # choose nothing and report this token, as for a prompt


class Sampled(NamedTuple):
    """Logprobs are the log-softmax of the whole raw row; `top` is in falling order, ties to the lower id."""

    token: int  # NO_TOKEN if the mask left nothing, or a raw logit is NaN or +inf
    margin: float  # the winner's lead over the runner-up, at most MAX_MARGIN: how sure a draft model is
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()


class Draw(NamedTuple):
    """Sampling that may still be under way."""

    tokens: "Tensor"  # [rows] on the device, of any type: each `Sampled.token`
    read: Callable[[], list[Sampled]]  # after the next `Platform.synchronize`
