"""Errors whose message is meant for the user."""


class StartupError(Exception):
    """The server cannot start. The message is one plain sentence that names the cause."""


class RequestError(Exception):
    """One request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GrammarFailed(Exception):
    """A request's grammar cannot go on, as when it passes its budget of work. It would do so again."""


class TooLong(RequestError):
    """A request needs at least `tokens`, and may have `limit`."""

    def __init__(self, message: str, param: str, limit: int, tokens: int) -> None:
        super().__init__(message, param)
        self.limit = limit
        self.tokens = tokens


def too_long(max_model_len: int, tokens: int, need: str, param: str) -> TooLong:
    """Clients that shorten their prompts look for these opening words."""
    message = f"This model's maximum context length is {max_model_len} tokens, but {need}."
    return TooLong(message, param, max_model_len, tokens)
