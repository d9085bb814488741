"""FP8: E4M3 weights, with a scale for each block or for each matrix."""

from engine.checkpoint.formats import settings
from engine.checkpoint.formats.settings import Settings, choice
from engine.checkpoint.formats.stored import StoredMatrix, read_e4m3
from engine.checkpoint.spec import Quantization, Scheme
from engine.checkpoint.tensors import FLOATS
from forerun_kernels.protocol import Minifloats


def parse(stored: Settings) -> Quantization:
    choice(stored, ["fmt"], ["e4m3"])
    choice(stored, ["expert_dtype", "store_dtype"], ["fp8"])
    choice(stored, ["scale_fmt"], ["float", "ue8m0"])
    choice(stored, ["activation_scheme"], ["dynamic", "static"])
    outputs, inputs = (
        (-1, -1) if stored.get("weight_block_size") is None else settings.block(stored, "weight_block_size")
    )
    scheme, ignore = Scheme("fp", 8, inputs, outputs, symmetric=True), settings.left_unquantized(stored)
    settings.log_unused("activations and of the KV cache" if stored.get("kv_cache_scheme") else "activations")
    return Quantization("fp8", (scheme,), ignore)


def read(matrix: StoredMatrix, quantization: Quantization) -> Minifloats | None:
    if matrix.dtype() in FLOATS:
        return None
    # Under either name the scale multiplies the codes.
    return read_e4m3(matrix, quantization.schemes[0], "_scale" if matrix.has("_scale") else "_scale_inv")
