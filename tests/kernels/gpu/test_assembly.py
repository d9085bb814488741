"""The interpreter skips inline PTX, so here it is carried out as NVIDIA's manual defines it."""

import random
import re

import pytest

from forerun_kernels.gpu.arithmetic import _inserting


def execute(assembly, base, words):
    move, distance, mask, table = re.fullmatch(
        r"{ \.reg \.b32 moved; (\S+) moved, \$2, (\d+); lop3\.b32 \$0, moved, (\w+), \$1, (\d+); }", assembly
    ).groups()
    moved = {"shl.b32": words << int(distance), "shr.u32": words >> int(distance)}[move]
    inputs = moved, int(mask, 16), base
    entries = (sum((each >> bit & 1) << 2 - at for at, each in enumerate(inputs)) for bit in range(32))
    return sum((int(table) >> entry & 1) << bit for bit, entry in enumerate(entries))


@pytest.mark.parametrize("shift", range(-12, 13, 2))
def test_one_instruction_inserts_bits_into_two_words_and_keeps_them_apart(shift):
    def shifted(word):
        return (word << shift if shift > 0 else word >> -shift) & 0xFFFF

    rng = random.Random(shift)
    for _ in range(20):
        mask, base, words = rng.getrandbits(16) & shifted(0xFFFF), rng.getrandbits(32), rng.getrandbits(32)
        halves = shifted(words & 0xFFFF) & mask, shifted(words >> 16) & mask
        assert execute(_inserting(shift, mask), base, words) == base | halves[0] | halves[1] << 16


@pytest.mark.parametrize(("shift", "mask"), [(4, 0x0008), (-4, 0x1000)])
def test_a_mask_that_reaches_the_other_word_does_not_compile(shift, mask):
    with pytest.raises(AssertionError, match="neighbouring"):
        _inserting(shift, mask)
