"""Which instruction set serves."""

import pytest
import torch

from forerun_kernels.cpu import CpuKernels
from forerun_kernels.cpu.choice import VARIABLE, _cases, choose_instruction_set
from forerun_kernels.cpu.storage import code_format
from forerun_kernels.protocol import KernelsUnavailable
from forerun_kernels.select import load_kernels
from forerun_kernels.self_check import check_kernels
from test_support.backends import CPU_NAMES, back_end


@pytest.fixture(autouse=True)
def _none_is_named(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


class LosesAStrip(CpuKernels):
    def linear(self, x, matrix, out, add=False):
        super().linear(x * (torch.arange(x.shape[1]) // 32 != 2) if matrix.quantized else x, matrix, out, add)


class NegatesWideGroups(CpuKernels):
    def linear(self, x, matrix, out, add=False):
        wide = (matrix.format, matrix.group_size) == (code_format(4, 128), 128)
        super().linear(-x if wide else x, matrix, out, add)


class WritesNothing(CpuKernels):
    def mix_experts(self, *arguments):
        pass


class RoundsOneRowOtherwise(CpuKernels):
    def attend(self, queries, cache, rows, out):
        super().attend(queries, cache, rows, out)
        if len(out) == 1:
            out[0, 5] = out[0, 5].nextafter(torch.tensor(9.0))


def refused(threads, isa):
    raise RuntimeError("Linux refused the permission")


FAULTS = {
    "the product with 8-bit weights in groups of 128 differs": LosesAStrip,
    "the product with 4-bit weights in groups of 128 differs": NegatesWideGroups,
    "the mixture of experts gives results that are not finite": WritesNothing,
    "attention gives a row other bits in another batch": RoundsOneRowOtherwise,
    "Linux refused the permission": refused,
}


def with_faulty(make):
    return lambda threads, isa: (make if isa == "faulty" else CpuKernels)(threads, "portable")


def test_every_instruction_set_passes_its_check_and_leaves_torchs_generator_alone(cpu):
    state = torch.get_rng_state()
    check_kernels(cpu, back_end("portable"), _cases())
    assert torch.equal(torch.get_rng_state(), state)


def test_the_fastest_is_chosen_in_silence(caplog):
    assert CpuKernels().isa == CPU_NAMES[0]
    assert not caplog.records


@pytest.mark.parametrize("cause", FAULTS)
def test_one_that_fails_gives_way_to_the_next_with_a_warning(caplog, cause):
    assert choose_instruction_set(["faulty", "sound", "portable"], with_faulty(FAULTS[cause])) == "sound"
    (warning,) = caplog.messages
    assert warning.startswith(f"The faulty kernels cannot be used here: {cause}")
    assert warning.endswith("Falling back to sound.")


def test_the_twin_is_no_fallback():
    assert choose_instruction_set(["faulty", "portable", "amx_twin"], with_faulty(refused)) == "portable"


@pytest.mark.parametrize(("text", "isa"), [("portable", "portable"), (" Portable\r", "portable"), ("", CPU_NAMES[0])])
def test_the_environment_can_name_one(monkeypatch, text, isa):
    monkeypatch.setenv(VARIABLE, text)
    assert load_kernels("cpu", threads=1).arithmetic == isa


def test_one_that_is_named_is_never_replaced(monkeypatch):
    monkeypatch.setenv(VARIABLE, "faulty")
    with pytest.raises(KernelsUnavailable, match=f"{VARIABLE} is 'faulty', but this processor runs only .*portable"):
        load_kernels("cpu")
    with pytest.raises(KernelsUnavailable, match=r"names the faulty kernels.*refused the permission"):
        choose_instruction_set(["faulty", "portable"], with_faulty(refused))
