"""A wrong call is an exception, never a stray read or write."""

import numpy as np
import pytest
import torch
from torch import zeros

from forerun_kernels.cpu import CpuKernels, extension
from forerun_kernels.protocol import SILU, Activation, Columns, DeltaInputs, Minifloats, Quantized, Routing, Rows, Runs
from forerun_kernels.sampling import SampleRow, SampleRule
from test_support.backends import CPU_NAMES, back_end
from test_support.kernels import ints

cpu = back_end(CPU_NAMES[0])
matrix = cpu.pack(zeros(6, 8))
down = cpu.pack(zeros(8, 3))
experts = cpu.group_experts([matrix] * 2, [down] * 2)
cache = cpu.new_cache(2, 4, 1, 8, torch.float32)


def place(position=0, sequence=0, table=(0, 1)):
    return Rows(ints([position]), ints([sequence]), ints([table]))


def four_bit(code=0, groups=1, order=None):
    return Quantized(torch.full((2, 32), code).byte(), zeros(2, groups).half(), zeros(2, 1).byte(), 4, 32, order)


def refine(order, group_size=32, columns=None):
    cpu.quantize(cpu.pack(zeros(2, 32)), 4, group_size, Columns(torch.ones(columns or len(order)), ints(order)))


def minifloats(bits=4, group_size=32, scales=torch.bfloat16, row_scales=2):
    return Minifloats(zeros(2, 32).byte(), zeros(2, 1, dtype=scales), zeros(row_scales), bits, group_size)


def mix(rows=1, logits=2, top_k=1, scales=None, grouped=experts):
    cpu.mix_experts(zeros(rows, 8), zeros(rows, logits), Routing(top_k, True, scales), grouped, SILU, zeros(rows, 8))


def convolve(taps=2, kept=1, table=(0, 1, 0), saves=1, in_place=False):
    x, runs = zeros(1, 8), Runs(ints([table]), ints([[0, 0]] * saves))
    cpu.convolve(x, zeros(taps, 8), zeros(1, kept, 8), runs, x if in_place else zeros(1, 8))


def delta_rule(keys=4, values=6, states=(1, 2, 4, 3)):
    x = DeltaInputs(*(zeros(1, width) for width in (keys, keys, values, 2, 2)), zeros(2), zeros(2))
    cpu.delta_rule(x, zeros(states), Runs(ints([[0, 1, 0]]), ints([[0, 0]])), None)


def sample(rule, **row):
    return cpu.sample(zeros(1, 40), [SampleRow(rule, 0, **row)])


MALFORMED = {
    "x has shape": lambda: cpu.linear(zeros(1, 7), matrix, zeros(1, 6)),
    "out has shape": lambda: cpu.linear(zeros(2, 8), matrix, zeros(1, 6)),
    "x is torch.float16": lambda: cpu.linear(zeros(1, 8).half(), matrix, zeros(1, 6)),
    "on meta": lambda: cpu.linear(zeros(1, 8, device="meta"), matrix, zeros(1, 6)),
    "columns of x": lambda: cpu.linear(zeros(8, 2).T, matrix, zeros(2, 6)),
    "tokens is torch.int64": lambda: cpu.embed(matrix, torch.tensor([0]), zeros(1, 8)),
    "index is not contiguous": lambda: cpu.take_rows(zeros(2, 8), ints([0] * 4)[::2], zeros(2, 8)),
    "weight has shape": lambda: cpu.rms_norm(zeros(1, 8), zeros(7), 1e-5, zeros(1, 8)),
    "gate has shape": lambda: cpu.glu(zeros(1, 2), zeros(1, 8), zeros(1, 8)),
    "up has shape": lambda: cpu.glu(zeros(1, 8), zeros(1, 1), zeros(1, 8)),
    "not 'relu'": lambda: cpu.glu(zeros(1, 8), zeros(1, 8), zeros(1, 8), Activation("relu")),
    "cap must": lambda: cpu.soft_cap(zeros(1, 8), 0),
    "cannot turn 8": lambda: cpu.rotate(zeros(1, 8), ints([0]), zeros(1, 8), head_dim=4),
    "sinks has shape": lambda: cpu.attend(zeros(1, 16), cache, place(), zeros(1, 16), sinks=zeros(1)),
    "whole heads": lambda: cpu.rotate(zeros(1, 6), ints([0]), zeros(1, 4)),
    "values has shape": lambda: cpu.store(zeros(1, 8), zeros(1, 4), cache, place()),
    "positions has shape": lambda: cpu.store(zeros(2, 8), zeros(2, 8), cache, place()),
    "whole groups": lambda: cpu.attend(zeros(1, 12), cache, place(), zeros(1, 12)),
    "window must": lambda: cpu.attend(zeros(1, 8), cache, place(), zeros(1, 8), window=-1),
    "whole heads of 3": lambda: cpu.norm_heads(zeros(1, 8), zeros(3), 1e-5),
    "order has shape": lambda: cpu.pack(four_bit(order=ints(range(31)))),
    "negative input": lambda: cpu.pack(four_bit(order=ints(range(-1, 31)))),
    "cannot have an order": lambda: cpu.embed(cpu.pack(four_bit(order=ints(range(32)))), ints([0]), zeros(1, 32)),
    "bias has shape": lambda: cpu.pack(zeros(6, 8), zeros(5)),
    "not torch.float64": lambda: cpu.pack(zeros(6, 8).double()),
    "weight is empty": lambda: cpu.pack(zeros(6, 0)),
    "do not fit in 4 bits": lambda: cpu.pack(four_bit(code=16)),
    "scales has shape": lambda: cpu.pack(four_bit(groups=2)),
    "4 bits cannot have groups of 64": lambda: cpu.pack(minifloats(group_size=64)),
    "8 bits cannot have groups of 16": lambda: cpu.pack(minifloats(8, 16)),
    "scales is torch.float32": lambda: cpu.pack(minifloats(scales=torch.float32)),
    "row_scales has shape": lambda: cpu.pack(minifloats(row_scales=1)),
    "cannot be of minifloats": lambda: cpu.embed(cpu.pack(minifloats()), ints([0]), zeros(1, 32)),
    "0 gate_ups": lambda: cpu.group_experts([], []),
    "2 gate_ups and 1 downs": lambda: cpu.group_experts([matrix] * 2, [down]),
    "gate_ups do not all": lambda: cpu.group_experts([down], [down]),
    "downs do not all": lambda: cpu.group_experts([matrix] * 2, [down, matrix]),
    "differ in format": lambda: cpu.group_experts([matrix, cpu.quantize(matrix, 8, 32)], [down] * 2),
    "expert's columns": lambda: cpu.group_experts([cpu.pack(four_bit(order=ints(range(32))))], [down]),
    "from group_experts": lambda: mix(grouped=matrix),
    "top_k must be from 1 to 2, not 3": lambda: mix(top_k=3),
    "top_k must be from 1 to 2, not 0": lambda: mix(top_k=0),
    "logits has shape": lambda: mix(logits=3),
    r"scales has shape \[1\]": lambda: mix(scales=zeros(1)),
    "taps, not 9": lambda: convolve(taps=9, kept=8),
    "states has shape": lambda: convolve(kept=2),
    "table has shape": lambda: convolve(table=(0, 1)),
    "saves has shape": lambda: convolve(saves=2),
    "in place": lambda: convolve(in_place=True),
    "keys of 12": lambda: delta_rule(keys=12),
    r"values has shape \[1, 5\]": lambda: delta_rule(values=5),
    "value_heads, key_dim": lambda: delta_rule(states=(2, 4, 3)),
    "quantized already": lambda: cpu.quantize(cpu.pack(four_bit()), 4, 32),
    "order must name every input": lambda: refine([*range(31), 0]),
    "and then only some of them": lambda: refine([*range(32), 32]),
    "some of them once more": lambda: refine([*range(32), 3, 3]),
    "whole groups of 64": lambda: refine([*range(32), 3], 64),
    "importance has shape": lambda: refine([*range(32), 3], columns=32),
    "4 or 8 bits": lambda: cpu.quantize(matrix, 3, 32),
    "multiple of 32": lambda: cpu.quantize(matrix, 4, 48),
    "heads of 7": lambda: cpu.new_cache(1, 1, 1, 7, torch.float32),
    "vocabulary of 41": lambda: sample(SampleRule(41)),
    "temperature must": lambda: sample(SampleRule(40, temperature=np.nan)),
    "top_p and min_p": lambda: sample(SampleRule(40, top_p=np.nan)),
    "mask must be 2": lambda: sample(SampleRule(40), mask=np.zeros(1, np.int32)),
    "bias must be": lambda: sample(SampleRule(40, bias=np.zeros(40))),
    "not 'sse9'": lambda: CpuKernels(isa="sse9"),
    "threads must": lambda: CpuKernels(threads=0),
}

OUT_OF_RANGE = {
    "token 6": lambda: cpu.embed(matrix, ints([6]), zeros(1, 8)),
    "row -1": lambda: cpu.take_rows(zeros(2, 8), ints([-1]), zeros(1, 8)),
    "row -2": lambda: cpu.put_rows(zeros(1, 8), ints([-2]), zeros(2, 8)),
    "row 2": lambda: cpu.put_rows(zeros(1, 8), ints([2]), zeros(2, 8)),
    "position 3": lambda: cpu.rotate(zeros(1, 8), ints([3]), zeros(3, 4)),
    "position 8": lambda: cpu.store(zeros(1, 8), zeros(1, 8), cache, place(position=8)),
    "sequence 1": lambda: cpu.store(zeros(1, 8), zeros(1, 8), cache, place(sequence=1)),
    "block 2": lambda: cpu.store(zeros(1, 8), zeros(1, 8), cache, place(position=4, table=(0, 2))),
    "block -1": lambda: cpu.attend(zeros(1, 8), cache, place(position=4, table=(-1, 0)), zeros(1, 8)),
    "pending token": lambda: sample(SampleRule(40, history=np.zeros(40, np.int32)), pending=[40]),
    "given token": lambda: sample(SampleRule(40), given=40),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_argument_is_named(message):
    with pytest.raises(ValueError, match=message):
        MALFORMED[message]()


@pytest.mark.parametrize("message", OUT_OF_RANGE)
def test_an_index_out_of_range_is_named(message):
    with pytest.raises(IndexError, match=message):
        OUT_OF_RANGE[message]()


@pytest.mark.skipif(len(CPU_NAMES) == 1, reason="this processor runs only the portable kernels")
def test_a_matrix_packed_for_another_instruction_set_is_refused():
    with pytest.raises(ValueError, match="laid out for"):
        back_end(CPU_NAMES[-1]).linear(zeros(1, 8), matrix, zeros(1, 6))


def test_an_empty_batch_does_nothing():
    nowhere = Rows(ints([]), ints([]), ints([[0]]))
    cpu.linear(zeros(0, 8), matrix, zeros(0, 6))
    cpu.store(zeros(0, 8), zeros(0, 8), cache, nowhere)
    cpu.attend(zeros(0, 8), cache, nowhere, zeros(0, 8))
    mix(rows=0)
    assert cpu.sample(zeros(0, 8), []) == []


def test_an_extension_built_from_other_sources_is_refused(monkeypatch, tmp_path):
    (tmp_path / "newer.cpp").write_text("int newer;")
    monkeypatch.setattr(extension, "SOURCES", tmp_path)
    with pytest.raises(ImportError, match="built from other sources"):
        CpuKernels()
