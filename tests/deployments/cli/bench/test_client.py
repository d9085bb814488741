import asyncio
from itertools import count

import httpx
import pytest

from deployments.cli.bench.client import Client
from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.summary import summarize
from deployments.cli.bench.traffic import Played, Run
from test_support.fake_openai import chunk, events, usage


def time_stream(content):
    """The stream arrives byte by byte, and each event a second after the one before."""

    async def trickle():
        for byte in content:
            yield bytes([byte])

    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=trickle()))
    http = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1/v1/")
    return asyncio.run(Client(http, "fake", True, clock=count().__next__).time_request({"messages": []}))


def answer(pieces, tokens):
    opening = chunk({"role": "assistant", "content": ""})
    return time_stream(
        events(opening, *(chunk({"content": text}) for text in pieces), chunk({}, "stop"), usage(tokens))
    )


def test_decoding_counts_the_servers_tokens_from_the_first_text_to_the_finish():
    timing = answer(["é", "\u2028😀", "many tokens at once"], tokens=31)
    assert (timing.first_token, timing.seconds, timing.decoding_rate) == (2, 5, 10)
    assert timing.answers == ("é\u2028😀many tokens at once",)


@pytest.mark.parametrize("pieces", [[], ["all at once"]])
def test_an_answer_in_one_piece_has_no_decoding_rate(pieces):
    assert answer(pieces, tokens=9).decoding_rate is None


def test_choices_and_tool_calls_are_kept_apart_and_call_ids_ignored():
    def called(call_id):
        call = {"tool_calls": [{"id": call_id, "function": {"name": "f", "arguments": "{}"}}]}
        return time_stream(events(chunk(call, "tool_calls", index=1), chunk({"content": "a"}, "stop"), usage(5)))

    assert called("one").answers == ("a", "f{}")
    assert called("one").same_answer(called("two"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (events(chunk({"content": "a"})), "ended before"),
        (events(chunk({"content": "a"}, "stop")), "no usage"),
        (events({"error": {"message": "the replica is gone"}}), "the replica is gone"),
        (events([1, 2]), "not an OpenAI stream"),
        (b"data: <html>\n\n", "not an OpenAI stream"),
    ],
)
def test_a_broken_stream_is_an_error_and_not_a_timing(content, cause):
    with pytest.raises(BenchError, match=cause):
        time_stream(content)


def test_speed_ups_compare_each_request_with_itself():
    quick, slow = answer(["a", "bcde"], tokens=5), answer("abcde", tokens=5)
    served = Run([Played(error="lost"), Played([quick])], seconds=4)
    summary = summarize("test", served, Run([Played([answer("other", tokens=50)]), Played([slow])], seconds=14))
    assert (summary.gain.compared, summary.gain.identical) == (1, 1)
    assert (summary.gain.decoding_speedup, summary.gain.request_speedup) == (5 / 2, 7 / 4)
    assert (summary.served.throughput, summary.plain.decoding_rate.p50) == (5 / 4, pytest.approx((4 + 49) / 5 / 2))
    assert not summary.passed


def test_cache_hits_are_a_share_of_all_prompt_tokens_and_unknown_if_the_server_never_tells():
    told = usage(1)
    told["usage"]["prompt_tokens_details"] = {"cached_tokens": 4}
    silent, hit = answer("a", tokens=1), time_stream(events(chunk({"content": "a"}, "stop"), told))
    assert summarize("test", Run([Played([silent, hit])], seconds=1)).served.cache_hits == 4 / 14
    assert summarize("test", Run([Played([silent])], seconds=1)).served.cache_hits is None
