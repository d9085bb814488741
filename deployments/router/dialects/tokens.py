"""/tokenize and /detokenize."""

from deployments.router.dialects.chat_reader import chat_conversation
from deployments.router.dialects.intake import Intake
from deployments.router.dialects.logprobs import token_name
from deployments.router.dialects.schemas.tokens import DetokenizeRequest, TokenizeRequest
from deployments.router.http.encoding import Json
from engine.errors import RequestError


def tokenize(intake: Intake, body: TokenizeRequest) -> Json:
    intake.check_model(body.model)
    tokens = intake.tokenize(chat_conversation(body) if body.prompt is None else body.prompt, body.add_special_tokens)
    names = [token_name(intake.vocabulary, token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": intake.max_model_len(), "tokens": tokens, "token_strs": names}


def detokenize(intake: Intake, body: DetokenizeRequest) -> Json:
    intake.check_model(body.model)
    if len(body.tokens) > (limit := 2 * intake.token_limit):  # more than /tokenize ever returns
        raise RequestError(f"There are {len(body.tokens)} tokens, and the limit is {limit}.", "tokens")
    intake.encoder.check_ids(body.tokens, "tokens")
    return {"prompt": intake.encoder.decode(body.tokens)}
