import asyncio
import contextlib
import logging
import random
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from deployments.router.routing.scrapes import render
from deployments.scheduler import traffic
from deployments.scheduler.metrics import Metrics
from deployments.scheduler.traffic import Traffic
from deployments.wire.messages import Milestones
from engine.config import Config
from engine.drafting.registry import LABELS
from engine.protocol import Finish, Output, Phases, Request, Sampling, StepResult, Stopping
from engine.scheduling.scheduler import Events, Load
from test_support.server import parse_samples, total

LOAD = Load(running=3, waiting=2, used_blocks=1, total_blocks=4)


class Replica:
    def __init__(self, name="a", model="m", **settings):
        config = Config(model, **settings)
        self.now = 0.0
        self.metrics = Metrics(SimpleNamespace(config=config, model_names=(model,)), name)
        self.traffic = Traffic(config, self.metrics, lambda: self.now)

    def arrive(self, *ids):
        self.traffic.arrived([Request(id, (7, 8, 9), Sampling(), Stopping(99)) for id in ids])

    def commit(self, id, count, after=1.0, **fields):
        self.now += after
        self.traffic.advanced([Output(id, 0, 0, tuple(range(count)), **fields)])

    def samples(self):
        return parse_samples(render([self.metrics.collect(LOAD)]).decode())


def test_a_burst_is_one_observation_for_each_token_and_they_share_its_time():
    replica = Replica()
    replica.arrive("r")
    replica.commit("r", 0, after=2)
    replica.commit("r", 1, after=3)
    replica.commit("r", 4, after=2, finish=Finish("stop"))
    samples = replica.samples()
    assert total(samples, "time_to_first_token_seconds_sum") == 5
    assert total(samples, "inter_token_latency_seconds_sum") == 2
    assert total(samples, "inter_token_latency_seconds_bucket", le="0.3") == 0
    assert total(samples, "inter_token_latency_seconds_bucket", le="0.5") == 4
    assert total(samples, "e2e_request_latency_seconds_sum") == 7
    assert total(samples, "generation_tokens_total") == 5


def test_an_answers_time_is_split_into_phases_and_its_lengths_are_counted():
    replica = Replica()
    replica.arrive("long", "short")
    replica.now += 1
    for id in "long", "short":
        replica.traffic.started(id)
    replica.commit("long", 1, after=2)
    replica.commit("long", 4, after=8, finish=Finish("stop"))
    replica.commit("short", 1, after=0, finish=Finish("length"))
    samples = replica.samples()
    expected = {  # sum and count
        "prefill_time_seconds": (2 + 10, 2),
        "decode_time_seconds": (8, 2),
        "inference_time_seconds": (20, 2),
        "time_per_output_token_seconds": (2, 1),
        "prompt_tokens": (6, 2),
        "generation_tokens": (6, 2),
        "max_num_generation_tokens": (5, 1),
    }
    for name, figures in expected.items():
        assert (total(samples, f"request_{name}_sum"), total(samples, f"request_{name}_count")) == figures, name
    assert [total(samples, "request_generation_tokens_bucket", le=le) for le in ("1.0", "2.0", "5.0")] == [1, 1, 2]


def test_a_resumed_request_keeps_the_phases_that_it_had_passed():
    replica = Replica()
    request = Request("r", (7,), Sampling(), Stopping(99), generated=(1, 2))
    replica.traffic.arrived([request], 10, [Milestones(started=1, first_token=3)])
    replica.traffic.started("r")
    replica.commit("r", 1, after=1, finish=Finish("stop"))
    names = "prefill_time", "decode_time", "time_per_output_token"
    assert [total(replica.samples(), f"request_{name}_seconds_sum") for name in names] == [2, 8, 4]


def test_drafts_of_many_shapes_equal_a_recount():
    replica, rng, expected = Replica(), random.Random(0), Counter()
    replica.arrive("r")
    for step in range(1, 101):
        drafted_by = tuple(rng.choices(["lookup", "model"], k=rng.randint(1, 12)))
        accepted = rng.randint(0, len(drafted_by))
        replica.commit("r", accepted + 1, drafted_by=drafted_by, accepted=accepted)
        expected.update((proposer, str(place)) for place, proposer in enumerate(drafted_by[:accepted]))
        if step in (3, 100):
            assert replica.metrics.total("spec_decode_num_drafts_total") == step
            places = [sample for sample in replica.samples() if "position" in sample.labels]
            assert {(s.labels["proposer"], s.labels["position"]): s.value for s in places} == expected


def test_a_chained_draft_counts_once_and_each_token_goes_to_its_proposer():
    replica = Replica()
    replica.arrive("r")
    replica.commit("r", 1)
    replica.commit("r", 4, drafted_by=("grammar", "grammar", "model", "model", "lookup"), accepted=3)
    samples = replica.samples()

    def by(name, label):
        return {s.labels[label]: s.value for s in samples if s.name == f"forerun:spec_decode_{name}" and s.value}

    assert by("num_drafts_total", "proposer") == {"grammar": 1}
    assert by("num_draft_tokens_total", "proposer") == {"grammar": 2, "model": 2, "lookup": 1}
    assert by("num_accepted_tokens_total", "proposer") == {"grammar": 2, "model": 1}
    assert by("num_accepted_tokens_per_pos_total", "position") == {"0": 1, "1": 1, "2": 1}


def test_a_trees_rows_have_their_own_series_and_its_depth_counts_as_drafted():
    replica, rng, seen = Replica(), random.Random(0), []
    replica.arrive(*"abcdef")
    for _ in range(30):
        outputs = []
        for id in "abcdef":
            depth = rng.choice([0, 1, 5])
            accepted, rows = rng.randint(0, depth), depth * rng.choice([1, 7])
            tokens = (1,) * (accepted + 1)
            if rng.random() < 0.1:  # a slow grammar let nothing be committed, though the rows were computed
                tokens, depth, accepted = (), 0, 0
            outputs.append(Output(id, 0, 0, tokens, drafted_by=("model",) * depth, accepted=accepted, draft_rows=rows))
        replica.traffic.advanced(outputs)
        seen += outputs
    samples = replica.samples()
    sizes = {"rows": [each.draft_rows for each in seen], "depth": [len(each.drafted_by) for each in seen]}
    assert total(samples, "spec_decode_num_draft_rows_total") == sum(sizes["rows"])
    assert total(samples, "spec_decode_num_draft_tokens_total") == sum(sizes["depth"])
    assert total(samples, "generation_steps_total") == sum(bool(each.tokens) for each in seen) < len(seen)
    for name, values in sizes.items():
        assert total(samples, f"spec_decode_tree_{name}_sum") == sum(values)
        for bound in 1, 4, 6, 32, 48:
            within = sum(0 < value <= bound for value in values)
            assert total(samples, f"spec_decode_tree_{name}_bucket", le=f"{bound}.0") == within


@pytest.mark.parametrize("name", ["drafts", "draft_tokens", "accepted_tokens"])
def test_every_proposer_has_a_series_before_its_first_draft(name):
    samples = [each for each in Replica().samples() if each.name == f"forerun:spec_decode_num_{name}_total"]
    assert {each.labels["proposer"]: each.value for each in samples} == dict.fromkeys(LABELS, 0)


def test_streams_that_fare_alike_in_a_step_each_count():
    replica = Replica()
    replica.arrive("a", "b", "c")
    replica.traffic.advanced([Output(id, 0, 0, (1,)) for id in "abc"])
    replica.now += 1
    replica.traffic.advanced([Output(id, 0, 0, (1, 2), drafted_by=("model",) * 3, accepted=1) for id in "abc"])
    samples = replica.samples()
    names = "num_drafts", "num_draft_tokens", "num_accepted_tokens", "num_accepted_tokens_per_pos"
    assert [total(samples, f"spec_decode_{name}_total") for name in names] == [3, 9, 3, 3]
    assert [total(samples, f"inter_token_latency_seconds_{part}") for part in ("count", "sum")] == [6, 3]


def test_choices_count_their_prompt_once_and_an_abort_is_no_latency():
    replica = Replica()
    replica.arrive("r-0", "r-1")
    replica.commit("r-0", 1, finish=Finish("length"))
    replica.commit("r-1", 1)
    replica.traffic.ended("r-1", "abort")
    samples = replica.samples()
    assert total(samples, "prompt_tokens_total") == 3
    assert [total(samples, "request_success_total", finished_reason=r) for r in ("stop", "length", "abort")] == [
        0,
        1,
        1,
    ]
    assert total(samples, "e2e_request_latency_seconds_count") == 1


def test_one_page_holds_every_replica_under_the_prefix_and_a_models_name_stays_text():
    model = 'a"b\\c\nd'
    replicas = [Replica(name, model, metrics_prefix="vllm") for name in "ab"]
    replicas[1].metrics.step_ran(StepResult(0, (), 1, Phases(forward=0.5), 2.5), Events([0.1], 1, 48, 32))
    page = render(replica.metrics.collect(LOAD) for replica in replicas).decode()
    samples = parse_samples(page)
    assert page.count("# TYPE vllm:generation_tokens_total counter") == 1
    assert {(s.name[:5], s.labels["model_name"], s.labels["replica"]) for s in samples} == {
        ("vllm:", model, name) for name in "ab"
    }
    assert total(samples, "step_seconds_total", phase="forward", replica="b") == 0.5
    assert total(samples, "spec_decode_speedup", replica="b") == 2.5
    assert total(samples, "prefix_cache_hits_total") == 32
    assert total(samples, "kv_cache_usage_perc", replica="a") == 0.25


def test_the_summary_covers_the_time_since_the_last_one_and_is_silent_without_traffic():
    replica = Replica()
    assert replica.traffic.summary(LOAD) is None
    replica.arrive("r")
    replica.metrics.step_ran(StepResult(0, ()), Events([], 0, 10, 4))
    replica.commit("r", 1)
    replica.commit("r", 4, drafted_by=("lookup",) * 4, accepted=3, draft_rows=9, finish=Finish("stop"))
    assert replica.traffic.summary(LOAD).startswith(
        "2.5 tokens/s, acceptance 75%, draft length 4.0, draft rows 9.0, prefix cache hits 40%"
    )
    assert replica.traffic.summary(LOAD) is None


@pytest.mark.parametrize("disabled", [False, True])
def test_the_summaries_can_be_turned_off(disabled, monkeypatch):
    def load():
        raise InterruptedError

    monkeypatch.setattr(traffic, "_SUMMARY_SECONDS", 0)
    with contextlib.nullcontext() if disabled else pytest.raises(InterruptedError):
        asyncio.run(Replica(disable_log_stats=disabled).traffic.log_summaries(load))


@pytest.mark.parametrize(
    ("settings", "endings"),
    [({}, ["1.00 s"]), ({"max_log_len": 2}, ["prompt begins [7, 8]"]), ({"disable_log_requests": True}, [])],
)
def test_the_request_log_shows_a_prompt_only_on_request(settings, endings, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("forerun"), "propagate", True)
    caplog.set_level(logging.INFO, "forerun")
    replica = Replica(**settings)
    replica.arrive("r")
    replica.commit("r", 1, finish=Finish("stop"))
    assert all(line.endswith(ending) for line, ending in zip(caplog.messages, endings, strict=True))


def test_the_manual_lists_exactly_the_metrics_that_exist():
    page = render([Replica().metrics.collect(LOAD)]).decode()
    manual = (Path(__file__).parents[3] / "docs/monitoring.md").read_text(encoding="utf-8")
    tables = manual.partition("## Metrics")[2].partition("## Health")[0]
    assert set(re.findall(r"^\| `(\w+)", tables, re.M)) == set(re.findall(r"# TYPE forerun:(\w+)", page))
    assert [label for label in LABELS if f"`{label}`" not in tables] == []
