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


class PromptLogprobs:
    """vLLM's `prompt_logprobs`: for each token but the first, itself and then the likeliest, by id.

    They are written step by step, since those of a whole long prompt would hold the event loop for seconds.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], alternatives: int | None) -> None:
        self._vocabulary = vocabulary
        self._prompt = prompt
        self._alternatives = alternatives  # None if they are not asked for
        self._entries: list[Json | None] = [None]

    def add(self, logprobs: Sequence[Logprobs]) -> None:
        if self._alternatives is not None:
            for scores in logprobs:
                self._entries.append(self._entry(self._prompt[len(self._entries)], scores))

    def fields(self) -> Json:
        return {} if self._alternatives is None else {"prompt_logprobs": self._entries}

    def _entry(self, token: int, scores: Logprobs) -> Json:
        ranked = {each: (logprob, rank) for rank, (each, logprob) in enumerate(scores.top[: self._alternatives], 1)}
        return {
            str(each): {"logprob": _finite(logprob), "rank": rank, "decoded_token": token_name(self._vocabulary, each)}
            for each, (logprob, rank) in ({token: (scores.logprob, scores.rank)} | ranked).items()
        }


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
