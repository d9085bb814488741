"""A case's traffic, served with speculation and without, and what was wrong with the answers."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import jsonschema
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.deployments.cases import Case
from deployments.cli.bench.client import connect
from deployments.cli.bench.comparison import play_both
from deployments.cli.bench.traffic import Pace, Run


class Outcome(NamedTuple):
    served: Run
    plain: Run
    longest_accepted: int  # draft tokens in one step


async def serve_traffic(url: str, case: Case) -> Outcome:
    async with connect(url) as client:
        served, plain = await play_both(client, case.episodes, Pace(len(case.episodes)), lambda: None)
        page = (await client.http.get(f"{url}/metrics")).text
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    positions = [int(sample.labels["position"]) for sample in samples if "position" in sample.labels]
    return Outcome(served, plain, max(positions, default=-1) + 1)


def faults(case: Case, outcome: Outcome) -> Iterator[str]:
    if errors := outcome.served.errors + outcome.plain.errors:
        yield from errors
        return
    for episode, served, plain in zip(case.episodes, outcome.served.timings, outcome.plain.timings, strict=True):
        if not served.same_answer(plain):
            yield "An answer differs from that with speculation off."
        if case.tokens not in (None, served.completion_tokens):
            yield f"An answer has {served.completion_tokens} tokens instead of {case.tokens}."
        if response_format := episode.body.get("response_format"):
            try:
                jsonschema.validate(json.loads(served.answers[0]), response_format["json_schema"]["schema"])
            except (ValueError, jsonschema.ValidationError):
                yield f"The answer {served.answers[0]!r} does not fit its schema."
