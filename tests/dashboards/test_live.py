"""A real Prometheus scrapes a live server under traffic. The replies are the oracle for what the panels show."""

import json
import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from engine.drafting.registry import LABELS
from test_support.models import write_tiny_model
from test_support.otlp import collecting
from test_support.prometheus import dashboards, needs_prometheus, panel_queries, panels, scraping
from test_support.server import forerun_serve, wait_until

pytestmark = needs_prometheus

CEILING = 12  # so that positions have two digits

# What vLLM 0.32's Grafana dashboards read.
VLLM_HISTOGRAMS = (
    "e2e_request_latency_seconds",
    "inter_token_latency_seconds",
    "iteration_tokens_total",
    "request_decode_time_seconds",
    "request_generation_tokens",
    "request_max_num_generation_tokens",
    "request_prefill_time_seconds",
    "request_prompt_tokens",
    "request_queue_time_seconds",
    "request_time_per_output_token_seconds",
    "time_to_first_token_seconds",
)
VLLM_OTHERS = (
    "generation_tokens_total",
    "kv_cache_usage_perc",
    "num_requests_running",
    "num_requests_waiting",
    "prompt_tokens_total",
    "request_success_total",
)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    model = tmp_path_factory.mktemp("tiny")
    write_tiny_model(model)
    speculation = json.dumps({"adaptive": False, "num_speculative_tokens": CEILING})
    flags = ["--served-model-name=tiny", f"--speculative-config={speculation}", "--kv-cache-memory-bytes=16M"]
    with (
        collecting() as collector,
        forerun_serve(str(model), *flags, f"--otlp-traces-endpoint={collector.endpoint}") as server,
        scraping(server.url, tmp_path_factory.mktemp("prometheus")) as prometheus,
    ):
        server.wait_ready()
        wait_until(lambda: prometheus.query("forerun:generation_tokens_total == 0"))  # a rate needs a first sample
        replies = send_traffic(server)
        ended = f"forerun:e2e_request_latency_seconds_count == {len(replies)}"
        prometheus.hold_at(f"{ended} and forerun:grammar_compile_seconds_count == 1")
        yield SimpleNamespace(prometheus=prometheus, replies=replies, collector=collector)


def send_traffic(server):
    """Drafts from several proposers, right and wrong, prompts that are cached, and one request that is refused."""

    def post(**fields):
        messages = [{"role": "user", "content": "one two three " * 6}]
        return server.http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0} | fields)

    def chat(fields):
        return post(**{"max_tokens": 48} | fields).raise_for_status().json()

    assert post(max_tokens=-1).status_code == 400
    first = chat({"ignore_eos": True})
    text = first["choices"][0]["message"]["content"]
    schema = {"type": "object", "properties": {"the sky is": {"enum": ["blue", "grey"]}}, "required": ["the sky is"]}
    later = [
        {"ignore_eos": True, "prediction": {"type": "content", "content": text}},
        {"ignore_eos": True, "prediction": {"type": "content", "content": "something else"}},
        {"structured_outputs": {"json": schema | {"additionalProperties": False}}},
        {"ignore_eos": True, "num_speculative_tokens": 0},
        *({"temperature": 1, "seed": seed} for seed in range(3)),
    ]
    with ThreadPoolExecutor(4) as pool:
        return [first, *pool.map(chat, later)]


def recount(live, field):
    return sum(reply["metrics"]["speculative_decoding"][field] for reply in live.replies)


@pytest.mark.parametrize("title", panels())
def test_each_query_of_a_panel_returns_data_for_this_replica_and_none_for_another(live, title):
    ((labels, _),) = live.prometheus.query("forerun:num_requests_running")
    for variables in {}, {"model": "tiny", "replica": labels["replica"]}:
        for query in panel_queries(title, **variables).values():
            values = [value for _, value in live.prometheus.query(query)]
            assert values, query
            assert all(0 <= value < math.inf for value in values), query
    assert live.prometheus.panel(title)  # each legend finds its labels
    assert live.prometheus.panel(title, model="other") == live.prometheus.panel(title, replica="other") == {}


def test_the_acceptance_panels_equal_a_recount_from_the_replies(live):
    drafted, accepted = Counter(), Counter()
    for reply in live.replies:
        for proposer, counts in reply["metrics"]["speculative_decoding"]["by_proposer"].items():
            drafted[proposer] += counts["drafted"]
            accepted[proposer] += counts["accepted"]
    assert set(+drafted) >= {"prediction", "grammar", "lookup"}
    rate = recount(live, "num_accepted_draft_tokens") / recount(live, "num_draft_tokens")
    assert 0 < rate < 1

    panel = live.prometheus.panel
    assert panel("Overall acceptance rate") == {"Overall acceptance rate": rate}
    assert panel("Acceptance rate") == pytest.approx({"accepted": rate})
    assert panel("Acceptance rate by proposer") == pytest.approx({p: accepted[p] / drafted[p] for p in +drafted})
    spared = panel("Accepted tokens by proposer")
    assert spared.keys() == panel("Draft tokens by proposer").keys() == set(LABELS)
    assert {p: spared[p] / sum(spared.values()) for p in LABELS} == pytest.approx(
        {p: accepted[p] / accepted.total() for p in LABELS}
    )
    by_position = panel("Acceptance rate by position")
    assert list(by_position.values()) == [by_position[str(position)] for position in range(CEILING)]
    assert sum(by_position.values()) == pytest.approx(accepted.total() / recount(live, "num_spec_steps"))


def test_lengths_and_cache_hits_equal_a_recount_from_the_replies(live):
    fields = "num_spec_steps", "num_draft_tokens", "num_accepted_draft_tokens"
    drafts, drafted, accepted = (recount(live, field) for field in fields)
    usages = [reply["usage"] for reply in live.replies]
    generated, prompts = (sum(usage[field] for usage in usages) for field in ("completion_tokens", "prompt_tokens"))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached > 0

    panel = live.prometheus.panel
    a_step = generated / recount(live, "num_steps")
    assert panel("Draft length") == pytest.approx({"drafted": drafted / drafts, "accepted": accepted / drafts})
    assert panel("Tokens a step") == pytest.approx({"all steps": a_step, "steps with a draft": 1 + accepted / drafts})
    assert panel("Overall draft length") == {"Overall draft length": drafted / drafts}
    assert panel("Overall tokens a step") == {"Overall tokens a step": a_step}
    assert panel("Prefix cache hits") == pytest.approx({"hits": cached / prompts})
    assert sum(panel("Where a step's time goes").values()) == pytest.approx(1)


def test_the_panels_of_trees_equal_a_recount_from_the_replies(live):
    fields = "num_spec_steps", "num_draft_tokens", "num_draft_rows", "num_accepted_draft_tokens"
    drafts, depth, rows, accepted = (recount(live, field) for field in fields)
    assert rows >= depth > 0

    panel = live.prometheus.panel
    assert panel("Overall draft rows") == {"Overall draft rows": rows / drafts}
    assert panel("Draft rows") == pytest.approx({"rows": rows / drafts, "depth": depth / drafts})
    assert panel("Draft rows accepted") == pytest.approx({"accepted": accepted / rows})
    sizes = panel("Tree sizes")
    assert 0 < sizes["depth p50"] <= sizes["depth p90"] <= min(CEILING, sizes["rows p90"])
    for name, expected in ("rows", rows), ("depth", depth):
        assert [value for _, value in live.prometheus.query(f"forerun:spec_decode_tree_{name}_sum")] == [expected]


@pytest.mark.parametrize("histogram", VLLM_HISTOGRAMS)
def test_each_histogram_of_vllms_dashboards_has_a_median_and_a_mean(live, histogram):
    def rate(part):
        return f'rate(forerun:{histogram}_{part}{{model_name="tiny", engine="0"}}[10m])'

    for query in f"histogram_quantile(0.5, sum by (le) ({rate('bucket')}))", f"{rate('sum')} / {rate('count')}":
        ((_, value),) = live.prometheus.query(query)
        assert 0 < value < math.inf


def test_the_other_series_of_vllms_dashboards_have_its_labels(live):
    for name in VLLM_OTHERS:
        assert live.prometheus.query(f'forerun:{name}{{model_name="tiny", engine="0"}}'), name
    ((labels, value),) = live.prometheus.query("forerun:cache_config_info")
    assert (value, labels["block_size"], labels["enable_prefix_caching"]) == (1, "16", "True")
    assert int(labels["num_gpu_blocks"]) > 0


def test_the_histograms_of_lengths_equal_a_recount_from_the_replies(live):
    fields = {"prompt": "prompt", "generation": "completion", "max_num_generation": "completion"}
    for name, field in fields.items():
        ((_, tokens),) = live.prometheus.query(f"forerun:request_{name}_tokens_sum")
        assert tokens == sum(reply["usage"][f"{field}_tokens"] for reply in live.replies)


def test_the_collector_gets_a_span_for_each_reply(live):
    spans = live.collector.spans
    wait_until(lambda: len(spans) == len(live.replies))
    for field in "num_spec_steps", "num_draft_tokens", "num_draft_rows", "num_accepted_draft_tokens":
        assert sum(span.attributes[f"forerun.speculation.{field}"] for span in spans) == recount(live, field)
    assert {span.attributes["gen_ai.response.model"] for span in spans} == {"tiny"}


def test_the_refused_request_shows_under_its_reason(live):
    assert +Counter(live.prometheus.panel("Refusals")) == {"invalid": 1}


def test_the_filters_offer_the_model_and_its_replica(live):
    ((labels, _),) = live.prometheus.query("forerun:generation_tokens_total")
    for dashboard in dashboards():
        offered = {}
        for variable in dashboard["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            match = {"match[]": series.replace("$model", "tiny")}
            offered[variable["name"]] = live.prometheus.get(f"label/{label}/values", **match)
        assert offered == {"model": ["tiny"], "replica": [labels["replica"]]}


def test_the_rules_run_and_read_only_series_that_the_server_has(live):
    (group,) = live.prometheus.get("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * 4
    for rule in group["rules"]:
        for series in re.findall(r"forerun:\w+(?:\{.*?\})?", rule["query"]):
            assert live.prometheus.query(series), series
