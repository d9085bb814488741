"""Turns a request's fields into the engine's requests, one for each choice."""

import hashlib
import random
from collections.abc import Callable, Iterable
from dataclasses import replace

from deployments.router.dialects.schemas.chat import ChatRequest
from deployments.router.dialects.schemas.completions import CompletionRequest
from deployments.router.dialects.schemas.generation import GenerationRequest
from engine.errors import RequestError, too_long
from engine.plan import Plan
from engine.protocol import Request, Sampling, Stopping
from engine.text.prompts import PromptEncoder

MAX_TOKENS_IN_ALL = 1 << 21  # of a request with several prompts

_SEED_BITS = 63
_DEFAULT_COMPLETION_TOKENS = 16
_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class ChoiceBuilder:
    def __init__(self, plan: Plan, encoder: PromptEncoder, max_model_len: Callable[[], int]) -> None:
        self._max_model_len = max_model_len
        self._plan = plan
        self._encoder = encoder
        self._seeds = random.Random(plan.config.seed)

    def build(
        self, body: ChatRequest | CompletionRequest, prompts: Iterable[list[int]], name: str
    ) -> list[list[Request]]:
        """The `n` choices of each prompt, as yet without a grammar. Their ids start with `name`."""
        shared = self._shared(body)
        built: list[list[Request]] = []
        tokens = 0
        for number, prompt in enumerate(prompts):
            max_tokens = max(self._max_tokens(body, prompt), 1)  # the engine always makes one; the reply may drop it
            tokens += len(prompt) * body.n
            if number and tokens > MAX_TOKENS_IN_ALL:
                raise RequestError(f"The prompts' tokens times n pass the limit of {MAX_TOKENS_IN_ALL}.", "prompt")
            first = replace(shared, prompt=tuple(prompt), stopping=replace(shared.stopping, max_tokens=max_tokens))
            built.append(self._seeded(body, first, f"{name}-{number}"))
        return built

    def _shared(self, body: ChatRequest | CompletionRequest) -> Request:
        """All that does not depend on the prompt. Every choice refers to these fields, and copies none."""
        self._encoder.check_ids(body.logit_bias, "logit_bias")
        self._encoder.check_ids(body.stop_token_ids, "stop_token_ids")
        logprobs = (body.top_logprobs if body.logprobs else None) if isinstance(body, ChatRequest) else body.logprobs
        return Request(
            id="",
            prompt=(),
            sampling=self._sampling(body),
            stopping=_stopping(body),
            logprobs=logprobs,
            score_prompt=isinstance(body, CompletionRequest) and body.echo and logprobs is not None,
            prediction=(body.prediction.text or None) if body.prediction else None,
            max_draft_tokens=body.num_speculative_tokens,
            cache_salt=body.cache_salt,
            priority=body.priority,
        )

    def _seeded(self, body: GenerationRequest, shared: Request, name: str) -> list[Request]:
        seed = self._seeds.getrandbits(_SEED_BITS) if body.seed is None else body.seed
        return [
            replace(shared, id=f"{name}-{index}", sampling=replace(shared.sampling, seed=_choice_seed(seed, index)))
            for index in range(body.n)
        ]

    def _max_tokens(self, body: ChatRequest | CompletionRequest, prompt: list[int]) -> int:
        limit = self._max_model_len()
        self._check_prompt(prompt, limit, "messages" if isinstance(body, ChatRequest) else "prompt")
        left = limit - len(prompt)
        max_tokens = asked_tokens(body)
        if max_tokens is None:
            max_tokens = left if isinstance(body, ChatRequest) else min(left, _DEFAULT_COMPLETION_TOKENS)
        if max_tokens > left:
            param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
            raise too_long(limit, f"the prompt has {len(prompt)} and {param} asks for {max_tokens} more", param)
        if body.min_tokens > max_tokens:
            raise RequestError(f"min_tokens is {body.min_tokens}, but at most {max_tokens} are made.", "min_tokens")
        return max_tokens

    def _check_prompt(self, prompt: list[int], limit: int, param: str) -> None:
        if not prompt:
            raise RequestError("The prompt has no tokens.", param)
        if len(prompt) >= limit:
            raise too_long(limit, f"the prompt has {len(prompt)}, which leaves none for the answer", param)
        self._encoder.check_ids(prompt, param)

    def _sampling(self, body: GenerationRequest) -> Sampling:
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        sampling = replace(self._plan.sampling_defaults, **given, logit_bias=tuple(body.logit_bias.items()))
        if sampling.top_p == 0:  # OpenAI takes this to mean the likeliest token
            return replace(sampling, top_p=1.0, top_k=1)
        return replace(sampling, top_k=max(sampling.top_k, 0))


def asked_tokens(body: ChatRequest | CompletionRequest) -> int | None:
    return body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens


def _stopping(body: GenerationRequest) -> Stopping:
    strings = [body.stop] if isinstance(body.stop, str) else body.stop
    return Stopping(
        max_tokens=1,
        min_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        token_ids=tuple(body.stop_token_ids),
        strings=tuple(string for string in strings if string),
        include_stop=body.include_stop_str_in_output,
        skip_special_tokens=body.skip_special_tokens,
    )


def _choice_seed(seed: int, index: int) -> int:
    """Later choices get a hash and not `seed + index`, so that neighbouring seeds share no choices."""
    if index:
        seed = int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest())
    return seed % (1 << _SEED_BITS)
