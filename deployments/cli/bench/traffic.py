"""Sends episodes at a set concurrency or arrival rate."""

import asyncio
import random
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from deployments.cli.bench.client import Client, Timing
from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.workloads import Episode


@dataclass(frozen=True)
class Pace:
    concurrency: int | None = 1  # None sets no bound
    rate: float | None = None  # episodes a second, arriving as a Poisson process


@dataclass
class Played:
    """The turns of an episode that were answered, and why the next was not."""

    turns: list[Timing] = field(default_factory=list)
    error: str | None = None
    category: str | None = None


@dataclass
class Run:
    episodes: list[Played] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def timings(self) -> list[Timing]:
        return [turn for episode in self.episodes for turn in episode.turns]

    @property
    def errors(self) -> list[str]:
        return [episode.error for episode in self.episodes if episode.error]

    @property
    def throughput(self) -> float:
        """Tokens generated a second, over all streams and with their prompts' time."""
        return sum(timing.completion_tokens for timing in self.timings) / self.seconds

    def extend(self, other: "Run") -> None:
        self.episodes += other.episodes
        self.seconds += other.seconds


async def play(
    client: Client, episodes: Sequence[Episode], pace: Pace, on_played: Callable[[], None] = lambda: None
) -> Run:
    seats = asyncio.Semaphore(pace.concurrency or len(episodes))

    async def arrive(episode: Episode, delay: float) -> Played:
        await asyncio.sleep(delay)
        async with seats:
            played = await _play_episode(client, episode)
        on_played()
        return played

    began = client.clock()
    played = await asyncio.gather(*map(arrive, episodes, _arrival_times(len(episodes), pace.rate)))
    return Run(played, client.clock() - began)


def _arrival_times(count: int, rate: float | None) -> list[float]:
    """The same for every run, so that runs can be compared."""
    generator = random.Random(0)
    return list(accumulate((generator.expovariate(rate) if rate else 0.0 for _ in range(count - 1)), initial=0.0))


async def _play_episode(client: Client, episode: Episode) -> Played:
    body, played = dict(episode.body), Played(category=episode.category)
    if client.is_forerun:
        # A new salt hides every earlier run from the prefix cache, from lookup and from recycling.
        body["cache_salt"] = episode.salt or secrets.token_hex(16)
    try:
        for length in episode.earlier_turns:
            played.turns.append(await client.time_request(body | {"messages": body["messages"][:length]}))
        played.turns.append(await client.time_request(body))
        for message in episode.follow_ups:
            answer = {"role": "assistant", "content": played.turns[-1].content}
            body["messages"] = [*body["messages"], answer, {"role": "user", "content": message}]
            played.turns.append(await client.time_request(body))
    except BenchError as error:
        played.error = str(error)
    return played
