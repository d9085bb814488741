"""Joins the metrics of all replicas."""

from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector


class _Joined(Collector):
    def __init__(self, replicas: Iterable[list[Metric]]) -> None:
        self._replicas = replicas

    def collect(self) -> Iterable[Metric]:
        joined: dict[str, Metric] = {}
        for families in self._replicas:
            for family in families:
                empty = Metric(family.name, family.documentation, family.type)
                joined.setdefault(family.name, empty).samples.extend(family.samples)
        return joined.values()


def render(replicas: Iterable[list[Metric]]) -> bytes:
    """What the replicas collected, as one page in Prometheus's text format."""
    return generate_latest(_Joined(replicas))
