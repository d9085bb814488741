"""The results, for a terminal."""

from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from deployments.cli.bench.summary import Category, Drafting, Figures, Gain, Percentiles, Summary

ERRORS_SHOWN = 5
_GAIN_HEADERS = ("decoding\nspeed-up", "request\nspeed-up", "identical", "accepted of drafted")
_DRAFTING_HEADERS = ("tokens\na step", "accepted", "draft\ndepth", "draft\nrows")


def show(summaries: Sequence[Summary], console: Console) -> None:
    speed = _table("workload", "requests", "first token, s\np50 / p99", "decoding, tok/s\np50 / p10")
    speed.add_column("request, s\np50 / p99", justify="right")
    speed.add_column("total\ntok/s", justify="right")
    compared = any(summary.gain for summary in summaries)
    gains = _table("workload", "cache\nhits", *(_GAIN_HEADERS if compared else ()))
    for summary in summaries:
        speed.add_row(Text(summary.workload), *_speed_cells(summary.served))
        if summary.plain:
            speed.add_row("  spec. off", *_speed_cells(summary.plain), style="dim")
        hits = summary.served.cache_hits
        if summary.gain or hits is not None:
            gain = _gain_cells(summary.gain) if summary.gain else []
            gains.add_row(Text(summary.workload), _number(hits, "{:.0%}"), *gain)
    console.print(speed)
    if gains.row_count:
        console.print(gains)
    if any(summary.drafting or summary.categories for summary in summaries):
        console.print(_by_category(summaries))
    errors = Counter(f"{summary.workload}: {error}" for summary in summaries for error in summary.errors)
    for error, count in errors.most_common(ERRORS_SHOWN):
        console.print(Text(f"{count} failed in {error}", style="red"))
    if len(errors) > ERRORS_SHOWN:
        console.print(f"{errors.total()} requests failed in all; --json lists every error.", style="red")


def _by_category(summaries: Sequence[Summary]) -> Table:
    """Each workload as a whole, and under it any categories."""
    table = _table("workload", "requests", "decoding\ntok/s", *_DRAFTING_HEADERS, "decoding\nspeed-up")
    for summary in summaries:
        served = summary.served
        whole = Category(summary.workload, served.requests, served.decoding_rate, summary.drafting, summary.gain)
        table.add_row(Text(summary.workload), *_category_cells(whole))
        for each in summary.categories:
            table.add_row(Text(f"  {each.category}"), *_category_cells(each))
    return table


def _category_cells(category: Category) -> list[str]:
    drafting = category.drafting or Drafting(None, None, None, None)
    return [
        str(category.requests),
        _spread(category.decoding_rate, "{0.p50:.1f}"),
        _number(drafting.tokens_a_step, "{:.2f}"),
        _number(drafting.acceptance, "{:.0%}"),
        _number(drafting.depth, "{:.1f}"),
        _number(drafting.rows, "{:.1f}"),
        _number(category.gain.decoding_speedup if category.gain else None, "{:.2f}×"),
    ]


def _number(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    table.add_column(first, overflow="fold")
    for header in others:
        table.add_column(header, justify="right")
    return table


def _speed_cells(figures: Figures) -> list[str]:
    return [
        str(figures.requests),
        _spread(figures.first_token_seconds, "{0.p50:.2f} / {0.p99:.2f}"),
        _spread(figures.decoding_rate, "{0.p50:.1f} / {0.p10:.1f}"),
        _spread(figures.request_seconds, "{0.p50:.1f} / {0.p99:.1f}"),
        f"{figures.throughput:.1f}",
    ]


def _spread(percentiles: Percentiles | None, template: str) -> str:
    return template.format(percentiles) if percentiles else "-"


def _gain_cells(gain: Gain) -> list[Text]:
    speedups = [_number(ratio, "{:.2f}×") for ratio in (gain.decoding_speedup, gain.request_speedup)]
    acceptance = [
        f"{proposer} {counts.accepted / counts.drafted:.0%} of {counts.drafted}"
        for proposer, counts in gain.by_proposer.items()
    ]
    return [
        *map(Text, speedups),
        Text(f"{gain.identical} of {gain.compared}", style="" if gain.identical == gain.compared else "bold red"),
        Text("\n".join(acceptance) or "no drafts"),
    ]
