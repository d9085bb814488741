"""Runs a workload with speculation and without it, so that neither run has an advantage."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MappingProxyType

from deployments.cli.bench.client import Client
from deployments.cli.bench.traffic import Pace, Run, play
from deployments.cli.bench.workloads import Episode

SPECULATION_OFF = MappingProxyType({"num_speculative_tokens": 0})


async def play_both(
    client: Client, episodes: Sequence[Episode], pace: Pace, on_played: Callable[[], None]
) -> tuple[Run, Run]:
    """The run as asked, and the run with speculation off. They never overlap, and take turns to go first."""
    served, plain = Run(), Run()
    size = _round_size(len(episodes), pace)
    for number, start in enumerate(range(0, len(episodes), size)):
        chosen = episodes[start : start + size]
        sides = [(served, chosen), (plain, [_plain(episode) for episode in chosen])]
        for run, side in reversed(sides) if number % 2 else sides:
            run.extend(await play(client, side, pace, on_played))
    return served, plain


def _plain(episode: Episode) -> Episode:
    """Under another salt, or the side that goes second would find the prompt cached and the answer known."""
    return replace(episode.with_fields(SPECULATION_OFF), salt=episode.salt and f"{episode.salt}-plain")


def _round_size(count: int, pace: Pace) -> int:
    """One episode if they run one by one. Otherwise half of them, if half can still fill every seat."""
    if pace == Pace(concurrency=1):
        return 1
    return -(-count // 2) if count >= 2 * (pace.concurrency or 1) else count
