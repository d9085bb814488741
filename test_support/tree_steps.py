"""Steps of random trees on a decoder, against plain decoding on the same one."""

import torch

from engine.model.inputs import NO_SLOT, Move, Replay, Span, StateUse
from test_support.tree_kernels import leaves_of, random_parents


def check_tree_steps(decoder, rng, steps, nodes, sequences=2):
    """Each sequence verifies trees and commits a path of each, while a twin reads only chains.

    Sequence i and its twin have the state slots 2i and 2i + 1. Each takes an equal share of the blocks.
    """
    recurrent, blocks = decoder.spec.recurrent, rng.sample(range(decoder.cache.blocks), decoder.cache.blocks)
    tables, done = [blocks[seat :: 2 * sequences] for seat in range(2 * sequences)], [0] * sequences

    def span(seat, tokens, known, kept_at=None, parents=()):
        start = done[seat // 2]
        state = StateUse(seat if start else NO_SLOT, ((start + known, seat),) if known else (), kept_at)
        return Span(tokens, start, tables[seat], len(tokens), state if recurrent else None, parents)

    for step in range(steps):
        trees = []
        for index in range(sequences):
            known, count = rng.randint(1, 2 if step else nodes), rng.randint(nodes // 2, nodes)
            parents = random_parents(rng, done[index] + known, count, deepest=6)
            trees.append(span(2 * index, rng.choices(range(300), k=known + count), known, index * nodes, parents))
        results = decoder.forward(trees).clone().split([len(tree.tokens) for tree in trees])
        moves, replays = [], []
        for index, (tree, logits) in enumerate(zip(trees, results, strict=True)):
            assert logits.isfinite().all()
            first = tree.start + len(tree.tokens) - len(tree.parents)
            leaves = leaves_of(tree.parents, first)
            accepted = rng.choice(leaves)[: rng.randint(0, 8)]
            for path in *leaves, accepted:
                rows = [slot - tree.start for slot in (*range(tree.start, first), *path)]
                twin = span(2 * index + 1, [tree.tokens[row] for row in rows], len(rows) * (path is accepted))
                assert torch.equal(decoder.forward([twin]), logits[rows])
            moves.append(Move(tree.blocks, first, accepted))
            replays.append(Replay([index * nodes + slot - first for slot in accepted], 2 * index))
            done[index] = first + len(accepted)
        decoder.move(moves)
        if recurrent:
            decoder.replay(replays)
