"""The replies, for the OpenAPI document. Generated replies are built as plain dicts; tests hold them to these."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from engine.protocol import ProposerName


class Reply(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Error(Reply):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Reply):
    error: Error


class AnthropicErrorReply(ErrorReply):
    type: Literal["error"]
    request_id: str


class PromptDetails(Reply):
    cached_tokens: int


class CompletionDetails(Reply):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class ProposerCounts(Reply):
    drafted: int
    accepted: int


class Speculation(Reply):
    num_steps: int = Field(description="Steps that generated tokens, with a draft or without.")
    num_spec_steps: int
    num_draft_tokens: int = Field(description="One for each level of a draft.")
    num_draft_rows: int = Field(description="Draft nodes that were verified, siblings included.")
    num_accepted_draft_tokens: int
    draft_acceptance_rate: float
    mean_acceptance_length: float
    by_proposer: dict[ProposerName, ProposerCounts]


class Metrics(Reply):
    speculative_decoding: Speculation


class Unenforced(Reply):
    param: str | None = Field(description="The request field that holds the schema.")
    keyword: str
    path: str = Field(description="A JSON pointer to the keyword's place in the schema.")
    reason: str


class Generated(Reply):
    id: str
    created: int
    model: str
    usage: Usage
    metrics: Metrics
    reproducible: bool = Field(True, description="False, and only then present, after a failover to other arithmetic.")
    unenforced: list[Unenforced] | None = Field(None, description="What a schema that is not strict went without.")


class RankedToken(Reply):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class Choice(Reply):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None = Field(description="The stop string or stop token that ended it.")
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None


class CalledFunction(Reply):
    name: str
    arguments: str


class Call(Reply):
    id: str
    type: Literal["function"]
    function: CalledFunction


class Answer(Reply):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = Field(None, description="The thinking, if the model's template knows of any.")
    reasoning_content: str | None = Field(None, description="The same.")
    tool_calls: list[Call] | None = None


class Alternative(Reply):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Reply):
    content: list[TokenLogprob]


class ChatChoice(Choice):
    message: Answer
    logprobs: ChatLogprobs | None


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs | None = None
    prompt_token_ids: list[int] | None = None


class TextLogprobs(Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(Generated):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Model(Reply):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "forerun"
    root: str
    max_model_len: int


class ModelList(Reply):
    object: Literal["list"] = "list"
    data: list[Model]


class Tokenized(Reply):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Reply):
    prompt: str


class TokenCount(Reply):
    input_tokens: int


class Load(Reply):
    server_load: int


class Version(Reply):
    version: str
