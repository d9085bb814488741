"""Checks that need a GPU, or the interpreter from the process's start. `python -m benchmarks.gpu` runs them."""

from dataclasses import replace

import pytest
import torch
from torch import Tensor
from triton.runtime import interpreter

from forerun_kernels.protocol import DeltaInputs, Routing, Rows, Runs
from forerun_kernels.reference import ReferenceKernels
from forerun_kernels.select import load_kernels


class Mirrored:
    """Runs a back end on device copies of host tensors, strides and surroundings included, and copies them back."""

    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        def call(*arguments, **options):
            copies = {}
            result = getattr(self._kernels, name)(*(self._mirror(each, copies) for each in arguments), **options)
            for original, copy in copies.values():
                original.copy_(copy)
            return result

        return getattr(self._kernels, name) if name == "pack" else call

    def _mirror(self, argument, copies):
        if isinstance(argument, Rows | Runs | Routing | DeltaInputs):
            return type(argument)(*(self._mirror(part, copies) for part in argument))
        if not isinstance(argument, Tensor):
            return argument
        base = argument if argument._base is None else argument._base
        _, copy = copies.setdefault(id(base), (base, base.to(self._kernels.device, copy=True)))
        return copy.as_strided(argument.shape, argument.stride(), argument.storage_offset())


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """At once, since the run may not reach its end."""
    if report.failed:
        print(f"\n{report.longreprtext}")


def pytest_collectreport(report):
    pytest_runtest_logreport(report)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """Spares Triton's interpreter half of its time, which goes to work that has no effect.

    It patches the language anew at every call within a kernel, where once a launch for each module is enough. And it
    computes a test for overflow beside every integer operation, which it reads only in its debug mode.
    """
    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}
    builder = interpreter.interpreter_builder

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_once)
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
        yield


@pytest.fixture(scope="session")
def kernels():
    return Mirrored(load_kernels("triton"))


@pytest.fixture(scope="session")
def reference():
    return ReferenceKernels()


@pytest.fixture(scope="session")
def on_gpu():
    """A GPU has time for more cases."""
    return load_kernels("triton").device.type == "cuda"
