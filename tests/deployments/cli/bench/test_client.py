import asyncio
from itertools import count

import httpx
import pytest
from rich.console import Console

from deployments.cli.bench.client import Client
from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.summary import Drafting, summarize
from deployments.cli.bench.tables import show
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


def test_the_next_turn_carries_the_first_choices_answer_without_its_thinking():
    other = chunk({"content": "No."}, "stop", index=1)
    timing = time_stream(events(chunk({"reasoning": "Hm. "}), other, chunk({"content": "Yes."}, "stop"), usage(5)))
    assert (timing.answers, timing.content) == (("Hm. Yes.", "No."), "Yes.")


def drafted(tokens, steps, drafts, depth, rows, accepted, pieces="ab"):
    counts = {"num_steps": steps, "num_spec_steps": drafts, "num_draft_tokens": depth, "num_draft_rows": rows}
    last = usage(tokens, metrics={"speculative_decoding": counts | {"num_accepted_draft_tokens": accepted}})
    return time_stream(events(*(chunk({"content": text}) for text in pieces), chunk({}, "stop"), last))


def test_each_category_has_its_own_figures_and_mt_benchs_are_also_pooled(capsys):
    answers = {
        "writing": [drafted(9, 3, 2, 8, 32, 6), drafted(9, 6, 2, 4, 8, 3)],
        "rag": [drafted(9, 9, 0, 0, 0, 0, pieces="abcd")],
        "coding": [drafted(9, 1, 1, 8, 8, 8)],
        "qa": [],
    }
    served = Run([Played(turns, category=name) for name, turns in answers.items()], seconds=1)
    plain = Run([Played([answer("abcdefgh", 9)] * len(turns), category=name) for name, turns in answers.items()], 1)
    summary = summarize("all", served, plain)
    assert {
        each.category: (each.requests, each.drafting, each.gain.decoding_speedup) for each in summary.categories
    } == {
        "qa": (0, None, None),
        "rag": (1, Drafting(1, None, None, None), 2),
        "coding": (1, Drafting(9, 1, 8, 8), 4),
        "writing": (2, Drafting(2, 9 / 12, 3, 10), 4),
        "mt_bench": (3, Drafting(2.7, 17 / 20, 4, 48 / 5), 4),
    }
    assert summary.drafting == Drafting(36 / 19, 17 / 20, 4, 48 / 5)
    show([summary], Console(width=80))
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"qa 0 - - - - - -", "rag 1 2.0 1.00 - - - 2.00×", "writing 2 4.0 2.00 75% 3.0 10.0 4.00×"} <= set(rows)


def test_cache_hits_are_a_share_of_all_prompt_tokens_and_unknown_if_the_server_never_tells():
    told = usage(1)
    told["usage"]["prompt_tokens_details"] = {"cached_tokens": 4}
    silent, hit = answer("a", tokens=1), time_stream(events(chunk({"content": "a"}, "stop"), told))
    assert summarize("test", Run([Played([silent, hit])], seconds=1)).served.cache_hits == 4 / 14
    assert summarize("test", Run([Played([silent])], seconds=1)).served.cache_hits is None
