"""Builds the C++ kernels. Everything else about the package is in pyproject.toml."""

import os
import platform
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/forerun_kernels/cpu/csrc")
EXTENSION = runpy.run_path("kernels/forerun_kernels/cpu/extension.py")

# Contraction would let the compiler fuse a product in one tile size and not in another, and so change the bits.
FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fno-math-errno", "-fno-strict-aliasing"]
FLAGS += ["-fvisibility=hidden", "-pthread", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
# AVX-VNNI and AMX are written in assembly, which takes no flag.
X86_FLAGS = {"avx2": AVX2, "avx_vnni": AVX2, "avx512_vnni": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}
X86 = platform.machine().lower() in ("x86_64", "amd64")
# The twin builds anywhere, but on x86 each of its fused products would be a call without these.
ISA_FLAGS = X86_FLAGS | {"amx_twin": AVX2} if X86 else {}

SANITIZE = os.environ.get("FORERUN_SANITIZE") == "1"  # `make sanitize` sets it
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"] if SANITIZE else []
STAND_INS = {"pages": Path("tests/kernels/sanitize/pages.cpp")} if SANITIZE else {}

if os.environ.get("FORERUN_EMULATE") == "1":  # `make emulate` sets it
    EMULATION = Path("tests/kernels/emulate")
    STAND_INS["processor"] = EMULATION / "processor.cpp"
    ISA_FLAGS["processor"] = AVX2
    ISA_FLAGS["avx_vnni"] = [*AVX2, "-include", str(EMULATION / "vnni.h")]
    ISA_FLAGS["avx512_vnni"] = [*ISA_FLAGS["avx_vnni"], f"-I{EMULATION}", "-DFORERUN_EMULATED_LANES"]
    ISA_FLAGS["avx512_bf16"] = [*ISA_FLAGS["avx512_vnni"], "-D__AVX512BF16__"]


def sources() -> list[str]:
    paths = [*sorted(SOURCES.glob("isa/*.cpp")), *sorted(SOURCES.glob("*.cpp"))]
    return [str(STAND_INS.get(path.stem, path)) for path in paths if X86 or path.stem not in X86_FLAGS]


class BuildKernels(build_ext):
    """Compiles the files side by side, each with the flags of its own instruction set."""

    def build_extension(self, extension: Extension) -> None:
        def compile_file(source: str) -> str:
            flags = FLAGS + SANITIZERS + ISA_FLAGS.get(Path(source).stem, [])
            return self.compiler.compile([source], self.build_temp, extension.define_macros, extra_postargs=flags)[0]

        with ThreadPoolExecutor(self.parallel or os.cpu_count()) as threads:
            objects = list(threads.map(compile_file, extension.sources))
        # Of an inline function that several files share, the linker keeps the first copy. So the plainest go first.
        objects.sort(key=lambda path: len(ISA_FLAGS.get(Path(path).stem, [])))
        target = self.get_ext_fullpath(extension.name)
        self.compiler.link_shared_object(objects, target, extra_postargs=["-pthread", *SANITIZERS], target_lang="c++")


digest = ("FORERUN_DIGEST", f'"{EXTENSION["source_digest"]()}"')
setup(
    ext_modules=[Extension(EXTENSION["NAME"], sources(), define_macros=[digest])],
    cmdclass={"build_ext": BuildKernels},
)
