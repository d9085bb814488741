"""The request to /v1/completions."""

from collections.abc import Mapping
from typing import ClassVar, Self, cast

from pydantic import Field, StrictInt, model_validator

from deployments.router.dialects.schemas.base import Items, refusal
from deployments.router.dialects.schemas.generation import MAX_TOP_LOGPROBS, GenerationRequest

MAX_CHOICES_IN_ALL = 1024


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationRequest.unsupported,
        "prompt_embeds": (),
        "suffix": ("",),
        "tools": ([],),
        "top_logprobs": (0,),
    }

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    max_tokens: int | None = Field(None, ge=0, description="Default: 16.")
    max_completion_tokens: int | None = Field(None, ge=0, description="Wins over max_tokens.")
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, description="How many alternatives to report.")
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], [self.prompt] if single else self.prompt)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.logprob_token_ids and self.logprobs is None:
            raise refusal("It needs logprobs", "logprob_token_ids")
        if (choices := len(self.prompts) * self.n) > MAX_CHOICES_IN_ALL:
            raise refusal(f"Prompts times n is {choices}, and the limit is {MAX_CHOICES_IN_ALL}", "prompt")
        return self
