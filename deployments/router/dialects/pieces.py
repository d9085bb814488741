"""The fields that a choice has on both routes."""

from collections.abc import Iterable, Sequence
from typing import Any

from deployments.router.http.encoding import Json
from engine.protocol import Finish


def common_piece(
    index: int, tokens: Sequence[int], finish: Finish | None, logprobs: Json | None, token_ids: bool
) -> Json:
    piece: Json = {"index": index, "logprobs": logprobs, "finish_reason": None}
    if finish:
        piece.update(finish_reason=finish.reason, stop_reason=finish.stop)
    if token_ids:
        piece["token_ids"] = tokens
    return piece


def join_common(pieces: Sequence[Json]) -> Json:
    first, last = pieces[0], pieces[-1]
    choice = {name: last[name] for name in ("index", "logprobs", "finish_reason", "stop_reason")}
    if first["logprobs"] is not None:
        choice["logprobs"] = {name: _chain(piece["logprobs"][name] for piece in pieces) for name in first["logprobs"]}
    if "token_ids" in first:
        choice["token_ids"] = _chain(piece["token_ids"] for piece in pieces)
    return choice


def _chain(lists: Iterable[Sequence[Any]]) -> list[Any]:
    return [item for items in lists for item in items]
