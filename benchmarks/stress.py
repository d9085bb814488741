"""Puts each client that could harm others beside a bystander's stream, and times that stream's gaps.

The exit status is 1 if the bystander's text changes, or its longest gap is over three times its longest alone.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from itertools import pairwise
from operator import truediv
from statistics import median
from typing import Any

import httpx

from benchmarks import machine
from benchmarks.soak.clients import ROUTE, Client
from benchmarks.soak.neighbours import NEIGHBOURS, long_body
from deployments.cli.bench.command import at_least
from test_support.server import forerun_serve

MOST_STRETCH = 3
# Few seats and a short queue, so that many requests wait and a few hundred uploads could fill it.
FLAGS = "--max-num-seqs=4", "--max-waiting-requests=256", "--disable-log-requests"
STORY = {"prompt": "Once upon a time", "temperature": 0.8, "seed": 1, "max_tokens": 600, "ignore_eos": True}


class Bystander:
    def __init__(self, http: httpx.Client, drafts: bool) -> None:
        self._http = http
        self._body = STORY | {"stream": True} | ({} if drafts else {"num_speculative_tokens": 0})
        self.text = "".join(self._pieces())
        self.unchanged = True

    def gaps(self, begin: Callable[[], Callable[[], bool]]) -> list[float]:
        """Once the stream runs, `begin` starts something, and returns what tells that it is over."""
        gaps: list[float] = []
        over = None
        while not (over and over()):
            text, times = "", []
            with contextlib.closing(self._pieces()) as pieces:
                for piece in pieces:
                    text += piece
                    times.append(time.perf_counter())
                    if (over := over or begin())():
                        break
            self.unchanged &= self.text.startswith(text)
            gaps += [later - earlier for earlier, later in pairwise(times)]
        return gaps

    def _pieces(self) -> Any:
        with self._http.stream("POST", ROUTE, json=self._body | {"cache_salt": uuid.uuid4().hex}) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))["choices"][0]["text"]


def visit(url: str, neighbour: Client, seed: int) -> float:
    """In a process of its own, or it would hold up the bystander's client. Returns its seconds."""
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        began = time.perf_counter()
        neighbour(http, random.Random(seed))
        return time.perf_counter() - began


def _for(seconds: float) -> Callable[[], bool]:
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() > end


def _turn(bystander: Bystander, start: Callable[[], Any]) -> tuple[list[float], list[float], float]:
    """The gaps beside a visit, those alone for as long after it, and the visit's seconds."""
    visits = []

    def begin() -> Callable[[], bool]:
        visits.append(start())
        second = _for(1)
        return lambda: visits[0].done() and second()

    beside, seconds = bystander.gaps(begin), visits[0].result()
    return beside, bystander.gaps(partial(_for, max(seconds, 1))), seconds


def _short_prompt_rows(http: httpx.Client, seeds: Iterator[int]) -> str:
    def seconds() -> float:
        body = {"prompt": "Two words", "max_tokens": 1, "cache_salt": uuid.uuid4().hex}
        return http.post(ROUTE, json=body).raise_for_status().elapsed.total_seconds()

    alone, behind = [seconds() for _ in range(9)], []
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(http.post, ROUTE, json=long_body(random.Random(next(seeds))))
        while wait([reading], 0.2).not_done:
            behind.append(seconds())
    return f"A two-word prompt takes {median(alone) * 1e3:.0f} ms alone, {median(behind) * 1e3:.0f} behind a long one."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Default: %(default)s.")
    parser.add_argument("--turns", type=at_least(1), default=3, help="Of each case; medians count. Default: 3.")
    parser.add_argument("--no-drafts", action="store_true", help="The bystander decodes plainly, in shorter steps.")
    parser.add_argument("--only", default="", help="Run the cases whose name holds this text.")
    arguments = parser.parse_args()
    seeds, passed = iter(range(sys.maxsize)), True
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        forerun_serve(arguments.model, *FLAGS) as server,
    ):
        pool.submit(int).result()  # forks now
        bystander = Bystander(server.wait_ready().http, not arguments.no_drafts)
        print(
            machine.describe(), "\n\n| beside | longest gap, ms | alone | ratio | median gap, ms | alone | its speed |"
        )
        print("| --- " * 7 + "|")
        for neighbour in (each for each in NEIGHBOURS if arguments.only in each.__name__):

            def start(neighbour: Client = neighbour) -> Any:
                return pool.submit(visit, server.url, neighbour, next(seeds))

            turns = [(*_turn(bystander, start), start().result()) for _ in range(arguments.turns)]
            beside, alone, seconds, by_itself = zip(*turns, strict=True)
            ratio = median(map(truediv, map(max, beside), map(max, alone)))
            longest = [median(map(max, gaps)) * 1e3 for gaps in (beside, alone)]
            middle = [median(map(median, gaps)) * 1e3 for gaps in (beside, alone)]
            speed = median(map(truediv, by_itself, seconds))
            figures = f"{longest[0]:.0f} | {longest[1]:.0f} | {ratio:.2f}× | {middle[0]:.1f} | {middle[1]:.1f}"
            print(f"| {neighbour.__name__.replace('_', ' ')} | {figures} | {speed:.0%} |", flush=True)
            passed &= ratio <= MOST_STRETCH
        print(f"\n{_short_prompt_rows(server.http, seeds)}")
    print(f"The bystander's text {'never changed' if bystander.unchanged else 'CHANGED'}.")
    return not (passed and bystander.unchanged)


if __name__ == "__main__":
    sys.exit(main())
