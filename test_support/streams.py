"""Sixteen streams of every kind against a live server, and the ways in which a replica can be lost under them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from test_support.server import wait_until

_KINDS = (
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1, "frequency_penalty": 0.5, "stop": "never in its answer"},
    {"temperature": 1, "guided_regex": "([a-z]{2,9} 日本 ){2000}"},
    {"temperature": 0.8, "n": 2, "logprobs": 1},
)


class Streamed(NamedTuple):
    texts: dict  # by choice
    tokens: int
    longest_gap: float  # between two events


def bodies(max_tokens):
    shared = {"max_tokens": max_tokens, "ignore_eos": True}
    return [shared | _KINDS[seed % 4] | {"prompt": f"Story {seed}", "seed": seed} for seed in range(16)]


def stream(server, body, on_event=lambda: None):
    texts, gap, last = {}, 0.0, None
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk, now = json.loads(line.removeprefix("data: ")), time.monotonic()
                assert "error" not in chunk, chunk
                gap, last = max(gap, now - (last or now)), now
                for choice in chunk["choices"]:
                    texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
                on_event()
    return Streamed(texts, chunk["usage"]["completion_tokens"], gap)


def stream_all(server, requests, midway=lambda: None):
    """Calls `midway` once every stream has begun."""
    begun = set()
    with ThreadPoolExecutor(len(requests)) as pool:
        runs = [pool.submit(stream, server, body, lambda at=at: begun.add(at)) for at, body in enumerate(requests)]
        wait_until(lambda: len(begun) == len(runs) or any(run.done() for run in runs), 120, pause=0.01)
        midway()
        return [run.result() for run in runs]


def check_unread_stream_pauses(server):
    """Unchecked, its 60 MB would pile up on the way. The model's context must exceed 4,000 tokens."""
    body = {"prompt": "Hello", "max_tokens": 4000, "n": 16, "logprobs": 20, "ignore_eos": True, "stream": True}
    body["num_speculative_tokens"] = 4  # the router counts unread steps, which long drafts would fill with any number
    before = server.metric("generation_tokens_total")
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)

        def at_rest():
            tokens = server.metric("generation_tokens_total")
            time.sleep(1)
            return server.held() == 0 and server.metric("generation_tokens_total") == tokens and tokens

        paused_at = wait_until(at_rest, 200)
        assert paused_at - before < 32_000
        counts = (server.metric("generation_tokens_total") for number, _ in enumerate(lines) if number % 1000 == 0)
        assert any(count > paused_at for count in counts)
    wait_until(lambda: server.held() == 0)


def faults(cluster):
    """Each returns the fault, aimed at one replica. The node goes last, since nothing replaces it."""

    def one(title):
        return cluster.server.processes_titled(title)[0]

    def remove_node():
        raylet = next(parent for parent in one("WorkerActor").parents() if parent.name() == "raylet")
        return lambda: cluster.remove_node(raylet)

    return {
        "a worker is killed": lambda: one("WorkerActor").kill,
        "a worker freezes": lambda: one("WorkerActor").suspend,
        "a scheduler is killed": lambda: one(":Scheduler").kill,
        "a scheduler freezes": lambda: one(":Scheduler").suspend,
        "a node is removed": remove_node,
    }
