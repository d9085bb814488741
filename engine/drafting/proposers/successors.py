"""Running means of the next token's probabilities after hashed contexts, in a fixed amount of memory."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_WIDTH = 12  # tokens kept for a context


class Successors:
    """One table for each order of context. A context has one place in its table, and takes it from whoever had it."""

    def __init__(self, least_rates: Sequence[float], contexts: int) -> None:
        """An order's mean weighs its latest sample by at least its rate, and so forgets."""
        places = len(least_rates) * contexts
        self._contexts = contexts
        self._least_rates = np.array(least_rates, np.float32)
        self._firsts = np.arange(0, places, contexts)
        self._keys, self._counts = np.zeros(places, np.int64), np.zeros(places, np.float32)
        self._tokens, self._means = np.zeros((places, _WIDTH), np.int32), np.zeros((places, _WIDTH), np.float32)

    def find(self, order: int, key: int) -> tuple[float, Iterable[tuple[int, float]]] | None:
        """How often the context was seen, and tokens with their mean probabilities. Those of 0 mean nothing."""
        place = order * self._contexts + key % self._contexts
        if self._keys.item(place) != key:
            return None
        return self._counts.item(place), zip(self._tokens[place].tolist(), self._means[place].tolist(), strict=True)

    def update(self, keys: NDArray[np.int64], tokens: NDArray[np.int32], probabilities: NDArray[np.float32]) -> None:
        """keys: [rows, orders]. tokens, probabilities: [rows, k]. Of rows that share a context, the first counts."""
        orders = keys.shape[1]
        places, first = np.unique(keys % self._contexts + self._firsts, return_index=True)
        wanted, rows = keys.ravel()[first], first // orders
        counts = np.where(self._keys[places] == wanted, self._counts[places], np.float32(0)) + 1
        rates = np.maximum(1 / counts, self._least_rates[first % orders])[:, None]
        old_tokens, old = self._tokens[places], self._means[places] * (1 - rates)
        new_tokens, new = tokens[rows], probabilities[rows] * rates
        same = (old_tokens[:, :, None] == new_tokens[:, None, :]) & (old > 0)[:, :, None]
        old += (same @ new[:, :, None])[:, :, 0]
        new[same.any(axis=1)] = 0
        means = np.concatenate([old, new], axis=1)
        best = np.arange(len(places))[:, None], np.argsort(-means, axis=1, kind="stable")[:, :_WIDTH]
        self._keys[places], self._counts[places] = wanted, counts
        self._tokens[places], self._means[places] = np.concatenate([old_tokens, new_tokens], axis=1)[best], means[best]
