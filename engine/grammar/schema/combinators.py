"""Follows `$ref`, `allOf`, `anyOf` and `oneOf`, until a schema is a plain choice between cases."""

from collections.abc import Sequence

from engine.grammar.schema.case import Case
from engine.grammar.schema.node import TYPES, Node

MAX_CASES = 4096  # choices within choices multiply


def cases_of(nodes: Sequence[Node], exclusive: bool = True) -> list[Case]:
    """A value that meets one of the cases meets all of `nodes`. Without `exclusive`, `oneOf` counts as `anyOf`."""
    cases = [Case()]
    for node in nodes:
        cases = _extend(cases, node, exclusive, ())
    return cases


def _extend(cases: list[Case], node: Node, exclusive: bool, ancestors: tuple[Node, ...]) -> list[Case]:
    if node in ancestors:
        ancestors[-1].waive("$ref", "it leads back to itself without describing a value")
        return cases
    ancestors = (*ancestors, node)
    cases = [longer for case in cases if (longer := case.plus(node)).allowed_types()]
    for part in node.referred() + node.children("allOf"):
        cases = _extend(cases, part, exclusive, ancestors)
    for keyword in ("anyOf", "oneOf"):
        branches = node.children(keyword)
        if len(cases) > 1 and len(cases) * len(branches) > MAX_CASES:
            node.waive(keyword, f"with the choices around it, it makes more than {MAX_CASES} cases")
        elif branches:
            chosen = [_extend(cases, branch, exclusive, ancestors) for branch in branches]
            if exclusive and keyword == "oneOf":
                chosen = _keep_apart(node, chosen, [cases_of([branch], exclusive=False) for branch in branches])
            cases = [case for group in chosen for case in group]
    return cases


def _keep_apart(node: Node, chosen: list[list[Case]], rivals: list[list[Case]]) -> list[list[Case]]:
    """Narrows the cases of each branch until no value of theirs meets another branch."""
    narrowed = []
    for branch, cases in enumerate(chosen):
        for other, group in enumerate(rivals):
            for rival in group if other != branch else ():
                parts = [_apart_from(node, case, rival, few=len(cases) <= 8) for case in cases]
                if None in parts:
                    node.waive("oneOf", f"branches {branch} and {other} may overlap; use `anyOf`")
                    return chosen
                cases = list(dict.fromkeys(case for part in parts for case in part or ()))
        narrowed.append(cases)
    return narrowed


def _apart_from(node: Node, case: Case, rival: Case, few: bool) -> list[Case] | None:
    """Cases for the values of `case` that do not meet `rival`. Unless they are `few` so far, one way has to do."""
    if _disjoint(case, rival):
        return [case]
    shared = case.allowed_types() & rival.allowed_types()
    meant = case.meant_types()
    if (shared - {"object"}) & meant:
        return None
    own = case.allowed_types() - shared - ({"number"} if "integer" in shared else set())
    others = [case.plus(node.added({"type": [kind for kind in TYPES if kind in own]}))] if own else []
    if "object" not in shared:
        return others
    if case.allowed_types() != {"object"}:
        case = case.plus(node.added({"type": "object"}))
    required, ways = case.names("required"), []
    for name in dict.fromkeys(required + case.names("properties") + rival.names("required")):
        ours, theirs = (cases_of(side.member(name), exclusive=False) for side in (case, rival))
        if all(_disjoint(one, other) for one in ours for other in theirs):
            if name in required or name in rival.names("required"):
                return [*others, case]  # with the member the value is not the rival's, nor without it
            ways += [case.plus(node.added({"required": [name]}))] if ours else []
        elif name not in required and name in rival.names("required"):
            ways.append(case.plus(node.added({"properties": {name: False}})))
    if not ways and "object" in meant:
        return None
    return others + (ways if few else ways[:1])


def _disjoint(one: Case, other: Case) -> bool:
    if one.constants and other.constants and not any(value in other.constants for value in one.constants):
        return True  # a long list of titled constants asks this of every pair, so it must be quick
    if not one.allowed_types() & other.allowed_types():
        return True
    for listing, checking in ((one, other), (other, one)):
        if (constants := listing.constants) is not None:
            return not any(map(checking.accepts, constants))
    return False
