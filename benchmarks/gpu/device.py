"""Names the device and the libraries, or what is in the way."""

import sys

import torch

from forerun_kernels.protocol import KernelsUnavailable
from forerun_kernels.select import load_kernels

if __name__ == "__main__":
    try:
        kernels = load_kernels("triton")
    except KernelsUnavailable as error:
        sys.exit(f"{error}\nThis command can rehearse without a GPU, given --interpret.")
    print(f"Kernels: {kernels.description}. torch {torch.__version__} sees {torch.cuda.device_count()} GPUs.")
