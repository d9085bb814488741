"""A body is scanned in pieces, and no cut changes what is found."""

import json

import pytest

from deployments.router.http import parsing
from engine.errors import RequestError


@pytest.mark.parametrize("piece", range(1, 9))
def test_escapes_are_read_across_a_cut(monkeypatch, piece):
    monkeypatch.setattr(parsing, "_PIECE", piece)
    quoted = {"a": '\\"' + "[" * 200 + "\\", "b": '"\\\\"' + "{" * 200}
    assert parsing.parse_json(json.dumps(quoted).encode()) == quoted
    with pytest.raises(RequestError, match="nested deeper"):
        parsing.parse_json(b'{"a": "\\\\", "b": ' + b"[" * 200 + b"]" * 200 + b"}")
    with pytest.raises(RequestError, match="lone surrogate"):
        parsing.parse_json(b'{"a": "\\ud800"}')
