"""Four command lines from real deployments, live and shortened. Only the address is not as typed."""

import asyncio
import contextlib
import re
import time

import psutil

from benchmarks.deployments import cases
from benchmarks.deployments.outcome import faults, serve_traffic
from test_support.server import forerun_serve, wait_until

STEP_TIMEOUT = 8


@contextlib.contextmanager
def served(make, folder, *flags):
    """Yields once the case's traffic has had the right answers."""
    case = make(folder, cases.SHORT)
    with forerun_serve(*case.words, *flags, "--host=127.0.0.1") as server:
        outcome = asyncio.run(serve_traffic(server.wait_ready().url, case))
        assert list(faults(case, outcome)) == []
        yield server, outcome


def followers(server):
    return [process for process in server.processes() if "FollowerActor" in " ".join(process.cmdline())]


def test_a_passage_of_a_long_prompt_is_copied_in_drafts_and_a_killed_rank_ends_its_replica(tmp_path):
    with served(cases.merging, tmp_path) as (server, outcome):
        (answer,) = outcome.served.timings
        assert answer.by_proposer["lookup"]["accepted"] > 0

        ranks = followers(server)
        body = {"prompt": "Hi", "max_tokens": 100_000, "stream": True, "ignore_eos": True}
        with server.http.stream("POST", "/v1/completions", json=body):
            ranks[1].kill()
            wait_until(lambda: re.search(r"Rank \d died", server.output) and "will resume" in server.output)
        wait_until(lambda: not set(ranks) & set(server.processes()))


def test_schemas_are_served_with_a_sharded_quantized_draft_and_a_frozen_rank_turns_health_red(tmp_path):
    with served(cases.schemas, tmp_path, f"--step-timeout={STEP_TIMEOUT}") as (server, _):
        assert "on every rank (gptq int4" in server.output
        (follower,) = followers(server)
        for rank in follower, server.process_titled("WorkerActor"):
            listening = [each.laddr.ip for each in rank.net_connections() if each.status == psutil.CONN_LISTEN]
            assert all(ip.endswith("127.0.0.1") for ip in listening)

        time.sleep(STEP_TIMEOUT + 1)
        assert server.health() == 200
        assert follower in server.processes()
        follower.suspend()
        wait_until(lambda: server.health() == 503, 3 * STEP_TIMEOUT)
        wait_until(lambda: follower not in server.processes())


def test_a_first_seeded_request_without_a_draft_is_answered(tmp_path):
    with served(cases.seeded, tmp_path) as (server, _):
        assert server.metric("spec_decode_num_draft_tokens_total") == 0


def test_eight_long_answers_finish_on_four_ranks_and_no_rank_outlives_the_server(tmp_path):
    with served(cases.long_answers, tmp_path) as (server, _):
        assert len(followers(server)) == 3
        server.process.terminate()
        assert server.wait_exit() == 0
        assert server.processes() == []
