"""PromQL over the series that a dashboard's model and replica filters leave."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Queries:
    prefix: str

    def series(self, name: str, *matchers: str) -> str:
        filters = ", ".join(('model_name=~"$model"', 'replica=~"$replica"', *matchers))
        return f"{self.prefix}:{name}{{{filters}}}"

    def rates(self, counter: str) -> str:
        return f"rate({self.series(counter)}[$__rate_interval])"

    def rate(self, counter: str, by: str = "") -> str:
        return total(self.rates(counter), by)

    def count(self, counter: str, window: str, *matchers: str, by: str = "") -> str:
        """What a counter gained in the window, in whole numbers.

        `increase` would miss what a series held at its first scrape, such as the failovers that a new replica took
        over at once. A series never resets, since a successor has another `replica`, so one with no past counts from
        zero. The past is an hour long, so that a series that missed some scrapes is not taken for new.
        """
        series = self.series(counter, *matchers)
        now = f"last_over_time({series}[{window}])"
        return total(f"{now} - last_over_time({series}[1h] offset {window}) or {now}", by)

    def percentile(self, histogram: str, percent: int) -> str:
        return f"histogram_quantile({percent / 100}, {self.rate(f'{histogram}_bucket', by='le')})"


def total(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def ratio(part: str, whole: str) -> str:
    """Empty where the whole is zero, so that an idle proposer or replica draws nothing."""
    return f"{part} / ({whole} > 0)"
