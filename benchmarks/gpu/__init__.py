"""One command that checks and times the GPU path: `python -m benchmarks.gpu`."""
