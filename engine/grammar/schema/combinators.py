"""Follows `$ref`, `allOf`, `anyOf` and `oneOf`, until a schema is a plain choice between cases."""

from collections.abc import Sequence

from engine.grammar.schema.case import Case
from engine.grammar.schema.node import Node


def cases_of(nodes: Sequence[Node], exclusive: bool = True) -> list[Case]:
    """A value that meets one of the cases meets all of `nodes`. Without `exclusive`, `oneOf` counts as `anyOf`."""
    cases = [Case()]
    for node in nodes:
        cases = _extend(cases, node, exclusive, ())
    return cases


def _extend(cases: list[Case], node: Node, exclusive: bool, ancestors: tuple[Node, ...]) -> list[Case]:
    if node in ancestors:
        raise ancestors[-1].refuse("$ref", "it leads back to itself without describing a value")
    ancestors = (*ancestors, node)
    cases = [case.plus(node) for case in cases]
    for part in ([node.referred()] if "$ref" in node.keywords else []) + node.children("allOf"):
        cases = _extend(cases, part, exclusive, ancestors)
    if branches := node.children("anyOf"):
        cases = [case for branch in branches for case in _extend(cases, branch, exclusive, ancestors)]
    if branches := node.children("oneOf"):
        chosen = [_extend(cases, branch, exclusive, ancestors) for branch in branches]
        if exclusive:
            chosen = _keep_apart(node, chosen, [cases_of([branch], exclusive=False) for branch in branches])
        cases = [case for group in chosen for case in group]
    return cases


def _keep_apart(node: Node, chosen: list[list[Case]], rivals: list[list[Case]]) -> list[list[Case]]:
    """Narrows the cases of each branch until no value of theirs meets another branch."""

    def narrowed(case: Case, branch: int) -> Case:
        for other, group in enumerate(rivals):
            for rival in group if other != branch else ():
                apart = _apart_from(node, case, rival)
                if apart is None:
                    raise node.refuse("oneOf", f"branches {branch} and {other} may overlap; use `anyOf`")
                case = apart
        return case

    return [[narrowed(case, branch) for case in group] for branch, group in enumerate(chosen)]


def _apart_from(node: Node, case: Case, rival: Case) -> Case | None:
    if _disjoint(case, rival):
        return case
    if not case.values("type"):
        case = case.plus(node.added({"type": case.written_types()}))
    shared = case.allowed_types() & rival.allowed_types()
    if shared != {"object"}:
        return None if shared else case
    required = case.names("required")
    for name in sorted(case.names("properties"), key=lambda name: name not in required):
        ours, theirs = (cases_of(side.member(name), exclusive=False) for side in (case, rival))
        if any(one.allowed_types() for one in ours) and all(_disjoint(one, other) for one in ours for other in theirs):
            return case.plus(node.added({"required": [name]}))
    for name in rival.names("required"):
        if name not in required:
            return case.plus(node.added({"properties": {name: False}}))
    return None


def _disjoint(one: Case, other: Case) -> bool:
    if not one.allowed_types() & other.allowed_types():
        return True
    for listing, checking in ((one, other), (other, one)):
        if (constants := listing.constants()) is not None:
            return not any(map(checking.accepts, constants))
    return False
