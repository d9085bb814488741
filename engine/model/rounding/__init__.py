"""Rounding the target at load, as --quantization asks."""
