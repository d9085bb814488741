"""The dashboard that shows what clients get, and what it takes."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.panels import Panel, events, lines, new_dashboard, stacked
from dashboards.queries import Queries, ratio, total


def serving(queries: Queries) -> Dashboard:
    rate, series = queries.rate, queries.series

    def percentiles(title: str, description: str, histogram: str) -> Panel:
        return lines(title, description, "s", {f"p{p}": queries.percentile(histogram, p) for p in (50, 90, 99)})

    panels = (
        percentiles("Time to first token", "From arrival at the replica.", "time_to_first_token_seconds"),
        percentiles("Time between tokens", "The tokens of one step share its time.", "inter_token_latency_seconds"),
        percentiles("Request latency", "From arrival at the replica to the last token.", "e2e_request_latency_seconds"),
        lines(
            "Throughput",
            "Tokens a second. Prompt tokens include cached ones.",
            "short",
            {"generated": rate("generation_tokens_total"), "prompt": rate("prompt_tokens_total")},
        ),
        stacked(
            lines(
                "Requests ended",
                "By reason. Each of a request's choices counts.",
                "reqps",
                {"{{finished_reason}}": rate("request_success_total", by="finished_reason")},
            )
        ),
        percentiles("Grammar compile time", "Grammars that were not in a router's cache.", "grammar_compile_seconds"),
        lines(
            "Queue",
            "Requests that hold blocks, and those that wait for them.",
            "short",
            {"running": total(series("num_requests_running")), "waiting": total(series("num_requests_waiting"))},
        ),
        percentiles(
            "Time in the queue", "From arrival at the replica to the first step.", "request_queue_time_seconds"
        ),
        events(
            "Refusals",
            "Requests that were turned away, by reason.",
            {"{{reason}}": queries.count("requests_refused_total", "$__interval", by="reason")},
        ),
        lines(
            "KV cache use",
            "The share of each replica's blocks that requests hold.",
            "percentunit",
            {"{{replica}}": series("kv_cache_usage_perc")},
        ).max(1),
        lines(
            "Prefix cache hits",
            "The share of prompt tokens that were found in the cache.",
            "percentunit",
            {"hits": ratio(rate("prefix_cache_hits_total"), rate("prefix_cache_queries_total"))},
        ).max(1),
        events(
            "Preemptions",
            "Times that a request gave up its blocks, for lack of free ones or to a quarantined request.",
            {"preemptions": queries.count("num_preemptions_total", "$__interval")},
        ),
        lines(
            "Replicas",
            "Those that answered the scrape.",
            "short",
            {"replicas": f"count({series('num_requests_running')})"},
        ).decimals(0),
        lines(
            "Replica age",
            "A line that ends is a replica that was lost or drained.",
            "s",
            {"{{replica}}": f"time() - {series('replica_start_time_seconds')}"},
        ),
        events(
            "Failovers",
            "Requests that moved, by the replica that took them over.",
            {"{{replica}}": queries.count("request_failovers_total", "$__interval", by="replica")},
        ),
    )
    return new_dashboard("Serving", queries, panels)
