"""Drafts copied from the request's own tokens (`ngram`), and from earlier answers too (`suffix`)."""

from engine.drafting.interface import Context, Guesser
from engine.drafting.proposers.copier import Copier
from engine.drafting.proposers.index import NgramIndex
from engine.drafting.proposers.memory import AnswerMemory
from engine.plan import Plan
from engine.vocabulary import Vocabulary

_INDEXED_AT_ONCE = 8192  # tokens, so that a long prompt does not hold up a step


class LookupProposer:
    def __init__(self, shortest: int, longest: int, remember_answers: bool) -> None:
        self._shortest = shortest
        self._longest = longest
        self._memory = AnswerMemory(shortest, longest) if remember_answers else None

    def begin(self, context: Context) -> Guesser:
        own = NgramIndex(context.tokens, self._shortest, self._longest)
        key = AnswerMemory.key(context.request.cache_salt)

        def indexes() -> list[NgramIndex]:
            if not context.draft:  # once a step, however often a draft searches
                own.update(_INDEXED_AT_ONCE)
            return [own, *self._memory.pages(key)] if self._memory else [own]

        return Copier(context, indexes, self._shortest, self._longest)

    def end(self, context: Context) -> None:
        prompt_length = len(context.request.prompt)
        if self._memory and len(context.tokens) > prompt_length:
            # The prompt's end comes along, so that the answer's first tokens can be found too.
            answer = context.tokens[max(0, prompt_length - self._longest) :]
            self._memory.remember(AnswerMemory.key(context.request.cache_salt), answer)


def create(plan: Plan, vocabulary: Vocabulary) -> LookupProposer:
    config = plan.config.speculative_config
    return LookupProposer(config.prompt_lookup_min, config.prompt_lookup_max, config.method != "ngram")
