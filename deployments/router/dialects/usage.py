"""Counts what a reply used, and what speculation did for it, from the outputs that it returned."""

from collections import Counter
from collections.abc import Sequence

from deployments.router.http.encoding import Json
from engine.protocol import Output, ProposerName, Request


class Tally:
    """A prompt counts once however many choices it has, and so do its cached tokens: those of its first choice."""

    def __init__(self, prompts: Sequence[Sequence[Request]]) -> None:
        self._prompt_tokens = sum(len(choices[0].prompt) for choices in prompts)
        self._cached = {choices[0].id: 0 for choices in prompts}
        self._cached_tokens = 0
        self._drafts = 0
        self._drafted: Counter[ProposerName] = Counter()
        self._accepted: Counter[ProposerName] = Counter()
        self._completion_tokens = 0

    def add(self, output: Output) -> None:
        self._completion_tokens += len(output.tokens)
        if output.request_id in self._cached:
            self._cached_tokens += output.cached_tokens - self._cached[output.request_id]
            self._cached[output.request_id] = output.cached_tokens
        if output.drafted_by:
            self._drafts += 1
            self._drafted.update(output.drafted_by)
            self._accepted.update(output.drafted_by[: output.accepted])

    def usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._accepted["prediction"],
                "rejected_prediction_tokens": self._drafted["prediction"] - self._accepted["prediction"],
            },
        }

    def metrics(self) -> Json:
        drafted, accepted = self._drafted.total(), self._accepted.total()
        speculation = {
            "num_spec_steps": self._drafts,
            "num_draft_tokens": drafted,
            "num_accepted_draft_tokens": accepted,
            "draft_acceptance_rate": accepted / max(drafted, 1),
            "mean_acceptance_length": 1 + accepted / max(self._drafts, 1),
            "by_proposer": {
                proposer: {"drafted": count, "accepted": self._accepted[proposer]}
                for proposer, count in self._drafted.items()
            },
        }
        return {"speculative_decoding": speculation}
