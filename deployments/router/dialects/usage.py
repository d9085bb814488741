"""Counts what a reply used, and what speculation did for it, from the outputs that it returned."""

from collections import Counter
from collections.abc import Sequence

from deployments.router.http.encoding import Json
from engine.grammar.spec import Unenforced
from engine.protocol import Output, ProposerName, Request


class Tally:
    """A prompt counts once however many choices it has, and so do its cached tokens: those of its first choice."""

    def __init__(self, prompts: Sequence[Sequence[Request]], unenforced: Sequence[Unenforced]) -> None:
        self.thinking_tokens = 0
        self._unenforced = unenforced
        self._reproducible = True
        self.prompt_tokens = sum(len(choices[0].prompt) for choices in prompts)
        self._cached = {choices[0].id: 0 for choices in prompts}
        self.cached_tokens = 0
        self._steps = 0
        self._drafts = 0
        self._draft_rows = 0
        self._drafted: Counter[ProposerName] = Counter()
        self._accepted: Counter[ProposerName] = Counter()
        self.completion_tokens = 0

    def add(self, output: Output, thinking_tokens: int) -> None:
        self._reproducible &= output.reproducible
        self.thinking_tokens += thinking_tokens
        self.completion_tokens += len(output.tokens)
        if output.request_id in self._cached:
            self.cached_tokens += output.cached_tokens - self._cached[output.request_id]
            self._cached[output.request_id] = output.cached_tokens
        self._steps += bool(output.tokens)
        self._draft_rows += output.draft_rows
        if output.drafted_by:
            self._drafts += 1
            self._drafted.update(output.drafted_by)
            self._accepted.update(output.drafted_by[: output.accepted])

    def caveats(self, first: bool = True) -> Json:
        """The fields that a reply has only where a promise was not kept. A stream tells the waivers `first`."""
        caveats: Json = {} if self._reproducible else {"reproducible": False}
        if first and self._unenforced:
            caveats["unenforced"] = [each._asdict() for each in self._unenforced]
        return caveats

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": self.thinking_tokens,
                "accepted_prediction_tokens": self._accepted["prediction"],
                "rejected_prediction_tokens": self._drafted["prediction"] - self._accepted["prediction"],
            },
        }

    def metrics(self) -> Json:
        drafted, accepted = self._drafted.total(), self._accepted.total()
        speculation = {
            "num_steps": self._steps,
            "num_spec_steps": self._drafts,
            "num_draft_tokens": drafted,
            "num_draft_rows": self._draft_rows,
            "num_accepted_draft_tokens": accepted,
            "draft_acceptance_rate": accepted / max(drafted, 1),
            "mean_acceptance_length": 1 + accepted / max(self._drafts, 1),
            "by_proposer": {
                proposer: {"drafted": count, "accepted": self._accepted[proposer]}
                for proposer, count in self._drafted.items()
            },
        }
        return {"speculative_decoding": speculation}
