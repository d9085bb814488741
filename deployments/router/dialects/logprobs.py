"""Logprobs in the shapes of chat and completions."""

from collections.abc import Sequence

from deployments.router.http.encoding import Json
from engine.protocol import Logprobs
from engine.vocabulary import Vocabulary

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def chat_logprobs(vocabulary: Vocabulary, tokens: Sequence[int], logprobs: Sequence[Logprobs]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {
            "token": token_name(vocabulary, token),
            "logprob": _finite(logprob),
            "bytes": [*_bytes(vocabulary, token)],
        }

    content = [
        entry(token, scores.logprob) | {"top_logprobs": [entry(*alternative) for alternative in scores.top]}
        for token, scores in zip(tokens, logprobs, strict=True)
    ]
    return {"content": content}


def text_logprobs(
    vocabulary: Vocabulary, tokens: Sequence[int], logprobs: Sequence[Logprobs | None], offsets: Sequence[int]
) -> Json:
    """A prompt's first token has no logprobs. As at OpenAI, the alternatives always include the token itself."""

    def alternatives(token: int, scores: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for candidate, logprob in (*scores.top, (token, scores.logprob)):
            named.setdefault(token_name(vocabulary, candidate), _finite(logprob))
        return named

    return {
        "tokens": [token_name(vocabulary, token) for token in tokens],
        "token_logprobs": [scores and _finite(scores.logprob) for scores in logprobs],
        "top_logprobs": [
            scores and alternatives(token, scores) for token, scores in zip(tokens, logprobs, strict=True)
        ],
        "text_offset": list(offsets),
    }


def ranked_logprobs(
    vocabulary: Vocabulary, prompt: Sequence[int], logprobs: Sequence[Logprobs], alternatives: int
) -> list[Json | None]:
    """vLLM's `prompt_logprobs`: for each token but the first, itself and then the likeliest, by id."""

    def entries(token: int, scores: Logprobs) -> Json:
        ranked = {each: (logprob, rank) for rank, (each, logprob) in enumerate(scores.top[:alternatives], 1)}
        return {
            str(each): {"logprob": _finite(logprob), "rank": rank, "decoded_token": token_name(vocabulary, each)}
            for each, (logprob, rank) in ({token: (scores.logprob, scores.rank)} | ranked).items()
        }

    return [None, *(entries(token, scores) for token, scores in zip(prompt[1:], logprobs, strict=True))]


def token_name(vocabulary: Vocabulary, token: int) -> str:
    """The token's text, or OpenAI's `bytes:\\xe2\\x80` for one that is not whole characters."""
    data = _bytes(vocabulary, token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _bytes(vocabulary: Vocabulary, token: int) -> bytes:
    # Alternatives come from the raw logits, which include the embedding's padding.
    return vocabulary.token_bytes[token] if token < len(vocabulary.token_bytes) else b""


def _finite(logprob: float) -> float:
    return min(logprob, 0.0) if logprob > _LEAST else _LEAST
