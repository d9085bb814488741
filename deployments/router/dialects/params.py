"""What a request asks of the generation, in whichever dialect it came."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from deployments.router.dialects.schemas.generation import Options
from deployments.router.http.caller import Caller
from engine.grammar.spec import GrammarSpec


@dataclass(frozen=True)
class GenerationParams:
    options: Options
    caller: Caller
    answer: GrammarSpec | None  # holds a reply that calls nothing
    max_tokens: int | None
    default_tokens: int | None = None  # without `max_tokens`; None is the rest of the context
    may_end_with_context: bool = False  # if not, a `max_tokens` that does not fit is refused
    stop: Sequence[str] = ()  # beside those of `options`
    n: int = 1
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] = ()
    score_prompt: bool = False
    prompt_logprobs: int | None = None
    thinking_budget: int | None = None  # negative is none too
    add_special_tokens: bool = False
    field_names: Mapping[str, str] = field(default_factory=dict)  # the dialect's, where they differ from chat's

    def field_name(self, name: str) -> str:
        return self.field_names.get(name, name)
