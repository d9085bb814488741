"""What only `make emulate` runs."""

import pytest
import torch

from test_support.backends import CPU_NAMES, back_end
from test_support.kernels import FORMATS, linear, random_weight, same_bits


def test_the_extension_under_test_has_every_instruction_set():
    assert CPU_NAMES[:4] == ("amx", "avx512_bf16", "avx512_vnni", "avx_vnni")


def products(form, *names):
    weight, x = random_weight(70, 700, form)[0], torch.randn(50, 700)
    return [linear(kernels, x, kernels.pack(weight)) for kernels in map(back_end, names)]


def test_the_assembly_gives_the_twins_bits():
    assert same_bits(*products(torch.bfloat16, "amx", "amx_twin"))


@pytest.mark.parametrize("form", [(8, 32), (4, 32), (4, 96)], ids=str)
def test_spans_of_one_strip_have_the_bits_of_vectors(form):
    assert same_bits(*products(form, "amx", "avx512_bf16"))


@pytest.mark.parametrize("form", [form for form in FORMATS if form != (8, 128)], ids=str)
def test_vnni_changes_no_bit_at_eight_lanes(form):
    """Except with wide groups of 8 bits, whose inputs keep 16 bits only without VNNI."""
    assert same_bits(*products(form, "avx_vnni", "avx2"))
