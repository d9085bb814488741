"""Requests' biases and histories, which stay on the device from one step to the next."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from forerun_kernels.sampling import SampleRule
from forerun_kernels.transfer import upload

ABSENT = -1


@dataclass
class _Seat:
    """Rows of the table."""

    bias: int
    history: int
    counted: int  # of `SampleRule.counted`


class Resident:
    """A rule's arrays travel once, as their entries that are not zero. After that only its new tokens do.

    table: int32 [rows, the widest vocabulary], the arrays' bits. A row is free again once its rule is gone.
    """

    def __init__(self, device: torch.device) -> None:
        self.table = torch.zeros(1, 1, dtype=torch.int32, device=device)
        self._seats: WeakKeyDictionary[SampleRule, _Seat] = WeakKeyDictionary()

    def update(self, rules: Iterable[SampleRule]) -> None:
        holders = [rule for rule in dict.fromkeys(rules) if rule.bias is not None or rule.history is not None]
        if arrivals := [rule for rule in holders if rule not in self._seats]:
            self._admit(arrivals)
        places: list[int] = []
        for rule in holders:
            seat = self._seats[rule]
            start = seat.history * self.table.shape[1]
            places += [start + token for token in rule.counted[seat.counted :]]
            seat.counted = len(rule.counted)
        if places:
            self._add(np.array(places, np.int64), np.full(len(places), 2, np.int32))

    def offsets(self, rule: SampleRule) -> tuple[int, int]:
        """Of its bias and its history in the flat table, until the next `update`. What is absent is negative."""
        seat = self._seats.get(rule)
        return (seat.bias * self.table.shape[1], seat.history * self.table.shape[1]) if seat else (ABSENT, ABSENT)

    def _admit(self, rules: list[SampleRule]) -> None:
        arrays = [array for rule in rules for array in (rule.bias, rule.history) if array is not None]
        rows = self._free_rows(len(arrays), max(map(len, arrays)))
        self.table.index_fill_(0, upload(np.array(rows, np.int64), self.table.device), 0)
        bits = [array.view(np.int32) for array in arrays]
        tokens = [np.flatnonzero(each) for each in bits]
        places = [row * self.table.shape[1] + own for row, own in zip(rows, tokens, strict=True)]
        self._add(np.concatenate(places), np.concatenate([each[own] for each, own in zip(bits, tokens, strict=True)]))
        given = iter(rows)
        for rule in rules:
            bias, history = (ABSENT if array is None else next(given) for array in (rule.bias, rule.history))
            self._seats[rule] = _Seat(bias, history, len(rule.counted))

    def _free_rows(self, count: int, width: int) -> list[int]:
        taken = {row for seat in self._seats.values() for row in (seat.bias, seat.history)} - {ABSENT}
        needed, (rows, columns) = len(taken) + count, self.table.shape
        if needed > rows or width > columns:
            more_rows = max(0, (1 << (needed - 1).bit_length()) - rows)
            self.table = torch.nn.functional.pad(self.table, (0, max(0, width - columns), 0, more_rows))
        return [row for row in range(len(self.table)) if row not in taken][:count]

    def _add(self, places: NDArray[Any], values: NDArray[np.int32]) -> None:
        """Sums of integers, which are the same in any order."""
        self.table.view(-1).index_add_(0, upload(places, self.table.device), upload(values, self.table.device))
