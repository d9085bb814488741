"""How many replicas Serve keeps, and for how long it lets one drain."""

from typing import Any

from ray.serve.config import AutoscalingContext

from engine.config import Config

LOAD = "held_requests"
POLICY = "deployments.scaling:by_load"
DRAIN_SECONDS = 600

_TARGET_SHARE = 0.75  # of --max-num-seqs: a replica takes minutes to start, so ask before requests queue


def by_load(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Serve's own rule, on the requests that the replicas hold. Serve then applies its bounds and delays."""
    loads = (context.aggregated_metrics or {}).get(LOAD)
    if not (loads and context.config):
        return context.target_num_replicas, {}
    return sum(loads.values()) / context.config.get_target_ongoing_requests(), {}


def replica_options(config: Config) -> dict[str, Any]:
    if config.most_replicas == config.data_parallel_size:
        return {"num_replicas": config.data_parallel_size}
    scaling = {
        "min_replicas": config.data_parallel_size,
        "max_replicas": config.most_replicas,
        "target_ongoing_requests": max(1, _TARGET_SHARE * config.max_num_seqs),
        "look_back_period_s": 20,
        "upscale_delay_s": 10,
        "downscale_delay_s": 300,
        "policy": {"policy_function": POLICY},
    }
    return {"autoscaling_config": scaling}
