"""The requests to /tokenize and /detokenize."""

from typing import Self

from pydantic import Field, StrictInt, model_validator

from deployments.router.dialects.schemas.base import Items, refusal
from deployments.router.dialects.schemas.chat import ChatFields, Message
from deployments.router.dialects.schemas.generation import MAX_MESSAGES, ModelRequest


class TokenizeRequest(ModelRequest, ChatFields):
    """Give either `prompt` or `messages`."""

    prompt: str | None = None
    messages: Items[Message] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool = Field(False, description="Default: true for a prompt, and false for messages.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _take_one(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise refusal("Give either it or messages", "prompt")
        if "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = self.prompt is not None
        return self


class DetokenizeRequest(ModelRequest):
    tokens: Items[StrictInt]
