"""How much of the prompts a step can take without holding up the streams, learnt from the steps that ran."""

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import NamedTuple

from engine.scheduling.entry import Entry

STRETCH = 2.9  # a step with prompts against one without: gaps stay under 3×, and prompts get over 60% of the time
BRISK_SECONDS = 0.1  # of a step with no stream in it, so that a request that arrives waits little
LONGEST_SECONDS = 2.0  # but up to this for `EFFICIENT_ROWS`, as fewer would stream all the weights for too little
EFFICIENT_ROWS = 96
FIRST_ROWS = 4  # beside streams, until a step has been timed

_NEAR_TOKENS = 1024  # a context this long is taken to double a row's cost. It only has to be the right order.
_DRIFT = 1.1  # streams whose load has changed by this factor are timed again
_RETIME_STEPS = 64
_EARLY_RETIME_STEPS = 6  # until there are `_SURE_TIMINGS`, since one step with few drafts or many says little
_SURE_TIMINGS = 3
_GROWTH = 4  # a prompt's step is trusted for this many times its work


class Work(NamedTuple):
    """Time grows with both measures, so work that is within a timed step's in both takes no longer."""

    rows: float = 0
    attended: float = 0  # rows, each weighted by its context

    @classmethod
    def of(cls, chunks: Iterable[tuple[Entry, int]]) -> "Work":
        weighted = [(rows, rows * _weight(entry, rows)) for entry, rows in chunks]
        return cls(*map(sum, zip(*weighted, strict=True)))

    def times(self, factor: float) -> "Work":
        return Work(self.rows * factor, self.attended * factor)

    def less(self, other: "Work") -> "Work":
        return Work(self.rows - other.rows, self.attended - other.attended)

    def rows_for(self, entry: Entry) -> int:
        """The longest chunk of this prompt that stays within it."""
        most = min(self.rows, self.attended / _weight(entry, 0))
        return max(0, int(min(most, self.attended / _weight(entry, max(0, most)))))


class _Planned(NamedTuple):
    streams: Work
    prompts: Work
    full: bool  # the prompts had more to give


class Pacer:
    """Times the streams' steps alone, and the prompts' work by what it adds to those."""

    def __init__(self) -> None:
        self._in_flight: deque[_Planned] = deque()
        self._rate: Work | None = None  # of prompts, a second
        self._timed = Work()  # the streams that `_alone` is about
        self._alone: deque[float] = deque(maxlen=5)
        self._steps_since_alone = 0
        self._put_off = False

    def allowance(self, streams: Work) -> Work:
        """For prompts, beside these streams."""
        if streams.rows:
            seconds = (STRETCH - 1) * self._seconds_alone(streams)
            return self._rate.times(seconds) if self._rate and seconds else Work(FIRST_ROWS, FIRST_ROWS)
        if self._rate is None:
            return Work(EFFICIENT_ROWS, 2 * EFFICIENT_ROWS)
        return self._rate.times(min(max(BRISK_SECONDS, EFFICIENT_ROWS / self._rate.rows), LONGEST_SECONDS))

    def wants_streams_alone(self, streams: Work, prompts: Sequence[Entry]) -> bool:
        """Whether this step should leave the prompts out, to be timed. A new prompt puts that off by one step."""
        valid_steps = _RETIME_STEPS if len(self._alone) >= _SURE_TIMINGS else _EARLY_RETIME_STEPS
        known = self._alone and _alike(streams, self._timed) and self._steps_since_alone < valid_steps
        coming = any(step.streams.rows and not step.prompts.rows for step in self._in_flight)
        due = bool(streams.rows) and not (known or coming)
        self._put_off = due and not self._put_off and not all(entry.started for entry in prompts)
        return due and not self._put_off

    def planned(self, streams: Work, prompts: Work, full: bool) -> None:
        self._in_flight.append(_Planned(streams, prompts, full))

    def observe(self, seconds: float) -> None:
        """The whole time of the oldest step in flight."""
        streams, prompts, full = self._in_flight.popleft()
        if seconds <= 0:
            return
        if prompts.rows:
            self._time_prompts(streams, prompts, full, seconds)
        elif streams.rows:
            if not _alike(streams, self._timed):
                self._timed = streams
                self._alone.clear()
            self._alone.append(seconds)
            self._steps_since_alone = 0

    def _time_prompts(self, streams: Work, prompts: Work, full: bool, seconds: float) -> None:
        self._steps_since_alone += 1
        # A step's first rows are nearly free, so a quick step earns only as much more as it was quick.
        share = max(seconds - self._seconds_alone(streams), seconds * (1 - 1 / STRETCH)) if streams.rows else seconds
        rate, old = prompts.times(1 / max(share, 0 if streams.rows else BRISK_SECONDS / _GROWTH)), self._rate
        if old is None:
            self._rate = rate
        elif full:
            self._rate = Work(*(min(new, (new + before) / 2) for new, before in zip(rate, old, strict=True)))
        else:  # rows are cheaper in a larger step, so a small one only shows that at least this many fit
            self._rate = Work(*map(max, rate, old))

    def _seconds_alone(self, streams: Work) -> float:
        """At least, or zero if nothing is known."""
        if not self._alone:
            return 0.0
        return median_low(self._alone) * min(1, *(now / then for now, then in zip(streams, self._timed, strict=True)))


def stream_work(decoding: Sequence[Entry]) -> Work:
    return Work(len(decoding), len(decoding) + sum([entry.planned for entry in decoding]) / _NEAR_TOKENS)


def _weight(entry: Entry, rows: float) -> float:
    return 1 + (entry.planned + rows / 2) / _NEAR_TOKENS


def _alike(one: Work, other: Work) -> bool:
    return all(ours <= _DRIFT * theirs and theirs <= _DRIFT * ours for ours, theirs in zip(one, other, strict=True))
