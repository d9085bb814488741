"""Turns a request's fields into the engine's requests, one for each choice."""

import hashlib
import random
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from deployments.router.dialects.params import GenerationParams
from deployments.router.dialects.schemas.generation import Options
from engine.errors import RequestError, too_long
from engine.plan import Plan
from engine.protocol import Request, Sampling, Stopping
from engine.text.prompts import PromptEncoder
from engine.vocabulary import Vocabulary

MAX_TOKENS_IN_ALL = 1 << 21  # of a request with several prompts
MAX_WORD_TOKENS = 64  # at each position, the worker looks up one run for every length that a bad word has

_SEED_BITS = 63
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
    def __init__(
        self, plan: Plan, vocabulary: Vocabulary, encoder: PromptEncoder, max_model_len: Callable[[], int]
    ) -> None:
        self._max_model_len = max_model_len
        self._plan = plan
        self._vocabulary = vocabulary
        self._encoder = encoder
        self._seeds = random.Random(plan.config.seed)

    def build(self, params: GenerationParams, prompts: Iterable[Sequence[int]]) -> list[list[Request]]:
        """The `n` choices of each prompt, as yet without a grammar."""
        shared = self._shared(params)
        name = uuid.uuid4().hex  # clients may choose equal ids
        built: list[list[Request]] = []
        tokens = 0
        for number, whole in enumerate(prompts):
            prompt = self._truncated(params, whole)
            max_tokens = max(self._max_tokens(params, prompt), 1)  # the engine always makes one; the reply may drop it
            tokens += len(prompt) * params.n
            if number and tokens > MAX_TOKENS_IN_ALL:
                raise RequestError(f"The prompts' tokens times n pass the limit of {MAX_TOKENS_IN_ALL}.", "prompt")
            first = replace(shared, prompt=tuple(prompt), stopping=replace(shared.stopping, max_tokens=max_tokens))
            built.append(self._seeded(params, first, f"{name}-{number}"))
        return built

    def _shared(self, params: GenerationParams) -> Request:
        """All that does not depend on the prompt. Every choice refers to these fields, and copies none."""
        options, caller = params.options, params.caller
        self._encoder.check_ids(options.logit_bias, "logit_bias")
        self._encoder.check_ids(options.stop_token_ids, "stop_token_ids")
        self._encoder.check_ids(params.logprob_token_ids, "logprob_token_ids")
        if options.prediction:  # the worker tokenizes it, while every running request waits
            self._encoder.check_length(options.prediction.text, self._max_model_len(), "prediction")
        return Request(
            id="",
            prompt=(),
            sampling=self._sampling(options),
            stopping=_stopping(options, params.stop),
            logprobs=params.logprobs,
            score_prompt=params.score_prompt or params.prompt_logprobs is not None,
            prompt_logprobs=params.prompt_logprobs,
            logprob_token_ids=tuple(dict.fromkeys(params.logprob_token_ids)),
            bad_words=self._bad_words(options.bad_words),
            prediction=(options.prediction.text or None) if options.prediction else None,
            max_draft_tokens=options.num_speculative_tokens,
            cache_salt=options.cache_salt,
            priority=options.priority,
            public_id=caller.request_id,
            trace_parent=caller.trace_parent,
            trace_state=caller.trace_state,
        )

    def _seeded(self, params: GenerationParams, shared: Request, name: str) -> list[Request]:
        seed = self._seeds.getrandbits(_SEED_BITS) if params.options.seed is None else params.options.seed
        return [
            replace(shared, id=f"{name}-{index}", sampling=replace(shared.sampling, seed=_choice_seed(seed, index)))
            for index in range(params.n)
        ]

    def _bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each as it is tokenized at a line's start, and after a space."""
        runs: dict[tuple[int, ...], None] = {}
        for index, word in enumerate(words):
            bare, spaced = (tuple(self._vocabulary.encode(space + word.lstrip())) for space in ("", " "))
            if not 0 < len(bare) <= MAX_WORD_TOKENS:
                param = f"bad_words[{index}]"
                raise RequestError(f"{param} has {len(bare)} tokens, and must have 1 to {MAX_WORD_TOKENS}.", param)
            runs |= {bare: None, spaced: None}
        return tuple(runs)

    def _truncated(self, params: GenerationParams, prompt: Sequence[int]) -> Sequence[int]:
        if (kept := params.options.truncate_prompt_tokens) is None:
            return prompt
        if kept == 0:
            raise RequestError("truncate_prompt_tokens cannot be 0.", "truncate_prompt_tokens")
        if kept < 0:
            asked = params.default_tokens if params.max_tokens is None else params.max_tokens
            if (kept := self._max_model_len() - max(asked or 1, params.options.min_tokens)) < 1:
                param = params.field_name("max_tokens")
                raise RequestError(f"{param} fills the context, so truncation would keep none of the prompt.", param)
        return prompt[-kept:] if params.options.truncation_side == "left" else prompt[:kept]

    def _max_tokens(self, params: GenerationParams, prompt: Sequence[int]) -> int:
        limit, length = self._max_model_len(), len(prompt)
        self._check_prompt(prompt, limit, params.field_name("messages"))
        left, max_tokens, min_tokens = limit - length, params.max_tokens, params.options.min_tokens
        if max_tokens is None:
            max_tokens = min(left, params.default_tokens or left, max(self._plan.max_new_tokens or left, min_tokens))
        elif params.may_end_with_context:
            max_tokens = min(max_tokens, left)
        if max_tokens > left:
            param = params.field_name("max_tokens")
            need = f"the prompt has {length} and {param} asks for {max_tokens} more"
            raise too_long(limit, length + max_tokens, need, param)
        if min_tokens > max_tokens:
            raise RequestError(f"min_tokens is {min_tokens}, but at most {max_tokens} are made.", "min_tokens")
        return max_tokens

    def _check_prompt(self, prompt: Sequence[int], limit: int, param: str) -> None:
        if not prompt:
            raise RequestError("The prompt has no tokens.", param)
        if len(prompt) >= limit:
            need = f"the prompt has {len(prompt)}, which leaves none for the answer"
            raise too_long(limit, len(prompt) + 1, need, param)
        self._encoder.check_ids(prompt, param)

    def _sampling(self, body: Options) -> Sampling:
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        sampling = replace(self._plan.sampling_defaults, **given, logit_bias=tuple(body.logit_bias.items()))
        if sampling.top_p == 0:  # OpenAI takes this to mean the likeliest token
            return replace(sampling, top_p=1.0, top_k=1)
        return replace(sampling, top_k=max(sampling.top_k, 0))


def _stopping(body: Options, more: Sequence[str]) -> Stopping:
    strings = [body.stop, *more] if isinstance(body.stop, str) else [*body.stop, *more]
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
