"""What routing by prefix gains, what a lost replica costs a stream, and how overload is met. On tiny models."""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.memory import MemoryLog
from deployments.router.routing import fleet
from test_support import streams
from test_support.cluster import cluster
from test_support.engine import Rig
from test_support.fleet import hit_rate
from test_support.models import write_tiny_model
from test_support.server import forerun_serve, wait_until

STEP_TIMEOUT = 10
SEATS, QUEUE = 8, 24
OVERLOAD = 5
OVERLOAD_SECONDS = 100


def routing(folder: Path) -> str:
    rig, turns = Rig(folder), itertools.count()
    rates = {"one replica": asyncio.run(hit_rate(rig, 1)), "two, by prefix": asyncio.run(hit_rate(rig, 2))}
    with mock.patch.object(fleet, "choose", lambda links, *_: links[next(turns) % len(links)]):
        rates["two, round-robin"] = asyncio.run(hit_rate(rig, 2))
    rows = (f"| {name} | {rate:.1%} | {rate / rates['one replica']:.2f}× |" for name, rate in rates.items())
    return "\n".join(["| replicas | prefix hit rate | against one |", "| --- | --- | --- |", *rows])


def failover(folder: Path) -> str:
    model, bodies = write_tiny_model(folder, max_position_embeddings=4096), streams.bodies(max_tokens=500)
    rows = ["| under 16 streams | same text | longest pause in a stream |", "| --- | --- | --- |"]
    with cluster() as nodes:
        keys = {"data_parallel_size": 2, "step_timeout": STEP_TIMEOUT, "kv_cache_memory_bytes": "64M"}
        nodes.deploy(keys | {"model": str(model)})
        nodes.wait_for_replicas(2)
        expected = streams.stream_all(nodes.server, bodies)
        for name, aim in {"nothing happens": lambda: lambda: None, **streams.faults(nodes)}.items():
            nodes.wait_for_replicas(2)
            wait_until(lambda: len(nodes.server.processes_titled(":Scheduler")) == 2)
            streamed = streams.stream_all(nodes.server, bodies, aim())
            same = sum(ours.texts == theirs.texts for ours, theirs in zip(streamed, expected, strict=True))
            rows.append(f"| {name} | {same} | {max(each.longest_gap for each in streamed):.1f} s |")
    return "\n".join(rows)


def overload(folder: Path) -> str:
    def ask_until(server: Any, end: float, number: int) -> list[tuple[int, float]]:
        answers = []
        while (sent := time.monotonic()) < end:
            body = {"prompt": f"Client {number} at {sent}", "max_tokens": 100, "ignore_eos": True}
            response = server.http.post("/v1/completions", json=body)
            answers.append((response.status_code, time.monotonic() - sent))
            time.sleep(int(response.headers.get("retry-after", 0)))
        return answers

    flags = f"--max-num-seqs={SEATS}", f"--max-waiting-requests={QUEUE}", "--disable-log-requests"
    clients = OVERLOAD * (SEATS + QUEUE)
    with forerun_serve(write_tiny_model(folder), *flags) as server, ThreadPoolExecutor(clients) as pool:
        memory, end = MemoryLog(server.wait_ready()), time.monotonic() + OVERLOAD_SECONDS
        runs = [pool.submit(ask_until, server, end, number) for number in range(clients)]
        while time.monotonic() < end:
            time.sleep(2)
            memory.sample()
        answers = [answer for run in runs for answer in run.result()]
    statuses = dict(Counter(status for status, _ in answers))
    refusal = statistics.median(seconds for status, seconds in answers if status == 429)
    summary = f"{clients} clients on a capacity of {SEATS + QUEUE}: {statuses}. The median 429 took {refusal:.3f} s."
    return f"{summary}\n\n{memory.table()}"


def main() -> None:
    parts = {part.__name__: part for part in (routing, failover, overload)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            print(parts[name](Path(folder)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
