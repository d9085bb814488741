"""Streams from a worker that costs nothing, through HTTP, and reports what each process of the control plane spent."""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks import machine
from deployments.cli.bench.command import at_least
from test_support.models import write_tiny_model
from test_support.server import free_port, serve_run

PROCESSES = {"scheduler": ":Scheduler", "router": ":Router", "proxy": "ProxyActor"}
CONTEXT = 8192
ROOT = Path(__file__).parents[2]


async def _stream(port: int, body: dict[str, Any]) -> None:
    """On a bare socket, so that the client takes little of the cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body)
    writer.write(
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    )
    tail = b""
    while not tail.endswith(b"\r\n0\r\n\r\n") and (data := await reader.read(1 << 16)):
        tail = (tail + data)[-1024:]
    writer.close()
    if f'"completion_tokens":{body["max_tokens"]},'.encode() not in tail:
        raise SystemExit(f"A stream ended early: {tail!r}")


async def _stream_all(port: int, streams: int, body: dict[str, Any]) -> None:
    await asyncio.gather(*(_stream(port, body | {"prompt": f"Stream {number}"}) for number in range(streams)))


def _measure(server: Any, port: int, streams: int, step_ms: int, tokens: int) -> str:
    def counters() -> dict[str, float]:
        spent = {name: sum(server.process_titled(title).cpu_times()[:2]) for name, title in PROCESSES.items()}
        return spent | {"steps": server.metric("step_seconds_total", phase="wait"), "clock": time.monotonic()}

    body = {"max_tokens": tokens, "priority": step_ms, "stream": True, "stream_options": {"include_usage": True}}
    before = counters()
    asyncio.run(_stream_all(port, streams, body))
    used = {name: value - before[name] for name, value in counters().items()}
    total = streams * tokens
    cells = [
        f"{step_ms} ms" if step_ms else "no time",
        f"{total / used['clock']:,.0f}",
        f"{total / used['steps']:.0f}",
        f"{1e3 * used['scheduler'] / used['steps']:.2f} ms",
        *(f"{1e6 * used[name] / total:.0f} µs" for name in ("router", "proxy")),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--streams", type=at_least(1), default=256, help="Streams at once.")
    parser.add_argument("--tokens", type=at_least(2), default=600, help="The length of each.")
    parser.add_argument(
        "--step-ms", type=at_least(0), nargs="+", default=[0, 10, 25], help="The worker sleeps this long."
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder, "model"), max_position_embeddings=CONTEXT)
        ports = {"the router's own port": free_port(), "Serve's proxy": free_port()}
        own, proxy = ports.values()
        keys = {"model": str(model), "max_num_seqs": arguments.streams, "disable_log_requests": True, "port": own}
        config = {
            "http_options": {"host": "127.0.0.1", "port": proxy},
            "logging_config": {"log_level": "WARNING", "enable_access_log": False},
            "applications": [{"import_path": "benchmarks.control_plane.app:build", "args": keys}],
        }
        Path(folder, "serve.yaml").write_text(yaml.safe_dump(config))
        with serve_run(Path(folder, "serve.yaml"), port=proxy, cwd=ROOT) as server:
            _measure(server.wait_ready(), own, arguments.streams, 25, 600)  # outlasts the grammar compiler's warming
            rows = [
                f"| {name} {_measure(server, port, arguments.streams, step_ms, arguments.tokens)}"
                for name, port in ports.items()
                for step_ms in arguments.step_ms
            ]
    print(f"{arguments.streams} streams of {arguments.tokens} tokens on {machine.describe()}. Times are CPU times.\n")
    print("| through | a step | tokens/s | streams a step | scheduler, a step | router, a token | proxy, a token |")
    print("| --- " * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
