"""The one error that a benchmark reports as a sentence."""


class BenchError(Exception):
    """Bad input, or a server that did not answer as it should. The message says which."""
