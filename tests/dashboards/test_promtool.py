"""Rules and queries on series that are written out, for what a live server would take hours to show."""

from pathlib import Path

import yaml

from test_support.prometheus import DASHBOARDS, needs_prometheus, panel_queries, promtool

pytestmark = needs_prometheus


def test_the_configuration_and_its_rules_are_valid():
    promtool("check", "config", DASHBOARDS / "prometheus/prometheus.yml")


def test_each_alert_fires_when_it_should_and_only_then():
    promtool("test", "rules", Path(__file__).with_name("alerts.yml"))


def check_panel(folder, title, series, expected, **variables):
    """`series` has one sample a minute. `expected` gives the panel's values by labels, for each minute."""
    (query,) = panel_queries(title, **variables).values()
    checks = [
        {
            "expr": query,
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in values.items()],
        }
        for minute, values in expected.items()
    ]
    inputs = [{"series": f"forerun:{name}", "values": values} for name, values in series.items()]
    path = folder / "test.yml"
    path.write_text(yaml.safe_dump({"tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]}))
    promtool("test", "rules", path)


def test_failovers_before_a_replicas_first_scrape_show_once_and_missed_scrapes_add_none(tmp_path):
    series = {'request_failovers_total{model_name="m", replica="new"}': "_ _ 16 16 18 stale _x8 19 19"}
    bars = {2: 16, 3: 0, 4: 2, 14: 1, 15: 0}
    expected = {minute: {'{replica="new"}': count} for minute, count in bars.items()}
    check_panel(tmp_path, "Failovers", series, expected, window="1m")


def test_overall_acceptance_counts_lost_and_new_replicas_within_the_range_and_the_filter(tmp_path):
    series = {
        'spec_decode_num_draft_tokens_total{model_name="m", replica="lost"}': "500 500 510 540 stale",
        'spec_decode_num_accepted_tokens_total{model_name="m", replica="lost"}': "0 0 10 30 stale",
        'spec_decode_num_draft_tokens_total{model_name="m", replica="new"}': "_ _ _ _ _ 20 40",
        'spec_decode_num_accepted_tokens_total{model_name="m", replica="new"}': "_ _ _ _ _ 5 10",
        'spec_decode_num_draft_tokens_total{model_name="other", replica="x"}': "0+100x6",
        'spec_decode_num_accepted_tokens_total{model_name="other", replica="x"}': "0+100x6",
    }
    title = "Overall acceptance rate"
    check_panel(tmp_path, title, series, {6: {"{}": (30 + 10) / (40 + 40)}}, model="m", window="5m")
    check_panel(tmp_path, title, series, {6: {"{}": 30 / 40}}, replica="lost", window="5m")


def test_the_speedup_weighs_replicas_by_their_tokens_so_an_idle_ones_last_estimate_drops_out(tmp_path):
    replicas = {"busy": (3, 180), "slow": (1, 60), "idle": (9, 0)}
    series = {}
    for name, (speedup, tokens) in replicas.items():
        series[f'spec_decode_speedup{{model_name="m", replica="{name}"}}'] = f"{speedup}x9"
        series[f'generation_tokens_total{{model_name="m", replica="{name}"}}'] = f"1000+{tokens}x9"
    check_panel(tmp_path, "Estimated speed-up now", series, {9: {"{}": 2.5}}, window="4m")
