"""Shares a step's rows among the prompts."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from engine.scheduling.entry import Entry
from engine.scheduling.pacing import Work

SCORED_ROWS = 256  # each of these needs logits over the whole vocabulary

_PRIORITY = attrgetter("request.priority")


def cut_chunks(prompts: Iterable[Entry], allowance: Work, most_rows: int) -> dict[Entry, int]:
    """The rows of each prompt that gets any. `prompts` come oldest first, and `most_rows` is a hard limit.

    Within a priority, half goes to those with the least left, so that a short prompt does not wait for a long one.
    The rest goes by age, so that a long one is never starved, and equal prompts end one after the other.
    """
    chunks: dict[Entry, int] = {}
    whole = Work(min(allowance.rows, most_rows), allowance.attended)
    used, scored = Work(), 0

    def give(entries: list[Entry], share: float) -> None:
        nonlocal used, scored
        limit = whole.less(whole.less(used).times(1 - share))
        for entry in entries:
            rows = min(entry.backlog - chunks.get(entry, 0), limit.less(used).rows_for(entry))
            if not chunks and share == 1:  # however slow the worker, prompts advance
                rows = max(rows, min(1, most_rows))
            if entry.request.score_prompt:
                rows = min(rows, SCORED_ROWS - scored)
                scored += rows
            if rows:
                chunks[entry] = chunks.get(entry, 0) + rows
                used = Work.of(chunks.items())

    for _, group in groupby(sorted(prompts, key=_PRIORITY), _PRIORITY):
        peers = list(group)
        give(sorted((entry for entry in peers if entry.backlog < peers[0].backlog), key=attrgetter("backlog")), 0.5)
        give(peers, 1)
    return chunks
