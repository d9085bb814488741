"""Random trees, and the checks of a back end's kernels on them that the CPU's tests and the GPU's share."""

import torch

from forerun_kernels.protocol import MAX_DETOUR, Rows
from test_support.kernels import blank, ints


def random_parents(rng, first, count, deepest=MAX_DETOUR):
    """The parent of each of `count` slots from `first` on. A tree may be bushy or deep, and in any order."""
    parents, depths, straight = [], {first - 1: 0}, rng.choice([0.2, 0.6, 0.9])
    for slot in range(first, first + count):
        open_slots = [each for each, depth in depths.items() if depth < deepest]
        parents.append(open_slots[-1] if rng.random() < straight else rng.choice(open_slots))
        depths[slot] = depths[parents[-1]] + 1
    return parents


def paths_of(parents, first):
    """Each node's slots, from the top down to its own."""
    paths = {first - 1: []}
    for slot, parent in enumerate(parents, first):
        paths[slot] = [*paths[parent], slot]
    return list(paths.values())[1:]


def leaves_of(parents, first):
    return [path for path in paths_of(parents, first) if path[-1] not in parents]


def tree_rows(paths, first, table):
    detours = [[slot for position, slot in enumerate(path, first) if slot != position] for path in paths]
    padded = [[len(detour), *detour, *[-7] * (MAX_DETOUR - len(detour))] for detour in detours]
    return Rows(ints([first + len(path) - 1 for path in paths]), ints([0] * len(paths)), table, ints(padded))


class TreeAttention:
    """A context and a tree after it, in shuffled blocks whose every other slot holds NaN."""

    def __init__(self, kernels, first, parents, heads, kv_heads, head_dim, dtype, block_size, window=0, sinks=None):
        self.kernels, self.first, self.parents, self.softmax = kernels, first, parents, (window, None, sinks)
        end = first + len(parents)
        self.queries, (self.keys, self.values) = (
            torch.randn(end, heads * head_dim),
            torch.randn(2, end, kv_heads * head_dim),
        )
        blocks = end // block_size + 1
        self.cache = kernels.new_cache(blocks, block_size, kv_heads, head_dim, dtype)
        self.table = ints(torch.randperm(blocks)[None])
        garbage = blank(blocks * block_size - first, kv_heads * head_dim)
        kernels.store(garbage, garbage, self.cache, self.chain(first, len(garbage)))
        if first:
            kernels.store(self.keys[:first], self.values[:first], self.cache, self.chain(0, first))

    def chain(self, start, count):
        return Rows(ints(range(start, start + count)), ints([0] * count), self.table)

    def as_tree(self, begin=0, end=None):
        """The results of these nodes, once the earlier ones are stored."""
        paths = paths_of(self.parents, self.first)[begin:end]
        return self._read([path[-1] for path in paths], tree_rows(paths, self.first, self.table))

    def path_by_path(self):
        out = torch.empty_like(self.queries)
        for path in leaves_of(self.parents, self.first):
            out[path] = self._read(path, self.chain(self.first, len(path)))
        return out[self.first :]

    def _read(self, slots, rows):
        out = blank(len(slots), self.queries.shape[1])
        self.kernels.store(self.keys[slots], self.values[slots], self.cache, rows)
        self.kernels.attend(self.queries[slots], self.cache, rows, out, *self.softmax)
        return out
