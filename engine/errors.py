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


def too_long(max_model_len: int, need: str, param: str) -> RequestError:
    """Clients that shorten their prompts look for these opening words."""
    return RequestError(f"This model's maximum context length is {max_model_len} tokens, but {need}.", param)
