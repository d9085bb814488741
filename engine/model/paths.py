"""A tree's parents, as the position and the detour of each node."""

from collections.abc import Sequence

from forerun_kernels.protocol import MAX_DETOUR

Detour = tuple[int, ...]
"""The slots of a path's nodes, from the first whose slot is not its position. Those below it are all such."""


def trace_paths(parents: Sequence[int], end: int) -> tuple[list[int], list[Detour]]:
    """For each of the last `len(parents)` slots before `end`."""
    root = end - len(parents) - 1
    if root < -1:
        raise ValueError(f"{len(parents)} parents are too many for {end} slots.")
    positions = [root]
    detours: list[Detour] = [()]
    for slot, parent in enumerate(parents, root + 1):
        if not root <= parent < slot:
            raise ValueError(f"The parent of slot {slot} is {parent}, and must be from {root} to {slot - 1}.")
        position = positions[parent - root] + 1
        detour = () if position == slot else (*detours[parent - root], slot)
        if len(detour) > MAX_DETOUR:
            raise ValueError(f"The path to slot {slot} has more than {MAX_DETOUR} nodes away from their positions.")
        positions.append(position)
        detours.append(detour)
    return positions[1:], detours[1:]
