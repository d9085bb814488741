"""Prometheus's alert rules. They read ranges of samples, so that one missed scrape does not restart their wait."""

from typing import Any


def alert_rules(prefix: str) -> dict[str, Any]:
    rules = [rule(prefix) for rule in (_acceptance_collapsed, _speculation_costs_time, _queue_growing, _flapping)]
    return {"groups": [{"name": "forerun", "rules": rules}]}


def _acceptance_collapsed(prefix: str) -> dict[str, Any]:
    """Against the model's own past, since what is normal depends on the traffic."""

    def rate(tokens: str, window: str) -> str:
        return f"sum by (model_name) (rate({prefix}:spec_decode_num_{tokens}_tokens_total{window}))"

    now, before = (f"{rate('accepted', w)} / {rate('draft', w)}" for w in ("[10m]", "[6h] offset 10m"))
    return _rule(
        "ForerunAcceptanceCollapsed",
        f"{now} < 0.5 * {before} and {rate('draft', '[10m]')} > 1",
        "10m",
        "Acceptance for {{ $labels.model_name }} is {{ $value | humanizePercentage }}, under half its usual rate.",
    )


def _speculation_costs_time(prefix: str) -> dict[str, Any]:
    """An idle replica keeps its last estimate, which then costs nobody anything."""
    return _rule(
        "ForerunSpeculationCostsTime",
        f"avg_over_time({prefix}:spec_decode_speedup[5m]) < 0.95 and rate({prefix}:generation_tokens_total[5m]) > 0",
        "10m",
        "Replica {{ $labels.replica }} runs at {{ $value | humanizePercentage }} of plain decoding's speed.",
    )


def _queue_growing(prefix: str) -> dict[str, Any]:
    """A full queue stops growing, and the alert must not end for that."""
    now, before = (
        f"sum by (model_name) (avg_over_time({prefix}:num_requests_waiting[2m]{offset}))"
        for offset in ("", " offset 5m")
    )
    full = f'sum by (model_name) (rate({prefix}:requests_refused_total{{reason="queue_full"}}[2m])) > 0'
    return _rule(
        "ForerunQueueGrowing",
        f"({now} > 10 and {now} > {before}) or {full}",
        "10m",
        "The queue for {{ $labels.model_name }} has been growing or full for ten minutes.",
    )


def _flapping(prefix: str) -> dict[str, Any]:
    """Scaling up and back shows no more replicas than ran at once, and a redeployment ends only old ones."""
    started = f"{prefix}:replica_start_time_seconds"
    seen = f"last_over_time({started}[30m])"
    replaced = f"count by (model_name) ({seen}) - max_over_time(count by (model_name) ({started})[30m:30s])"
    short_lived = f"count by (model_name) ({seen} > time() - 30 * 60 unless last_over_time({started}[1m]))"
    return _rule(
        "ForerunReplicaFlapping",
        f"{replaced} >= 3 and {short_lived} >= 2",
        "2m",
        "{{ $value }} replicas of {{ $labels.model_name }} were replaced in half an hour.",
    )


def _rule(name: str, expression: str, wait: str, summary: str) -> dict[str, Any]:
    return {
        "alert": name,
        "expr": expression,
        "for": wait,
        "labels": {"severity": "warning"},
        "annotations": {"summary": summary},
    }
